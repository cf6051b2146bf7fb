"""What transformers and PyTorch give by themselves, outside Gaudi mode."""

import cases
import torch
from common import report


def texts():
    model, tokenizer = cases.smollm2()
    return cases.continuations(model, tokenizer, tokenizer(cases.PROMPTS, return_tensors="pt", padding=True))


class HybridProduct(torch.autograd.Function):
    """With scales of 1, which optimum-habana's recipe keeps for its first 16 steps."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x.to(torch.float8_e4m3fn).float() @ weight.to(torch.float8_e4m3fn).float().T

    @staticmethod
    def backward(ctx, grad):
        grad, x, weight = (tensor.to(torch.float8_e5m2).float() for tensor in (grad, *ctx.saved_tensors))
        return grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2)


def losses(in_fp8=False):
    model = cases.tiny("llama")
    for layer in model.modules():
        if in_fp8 and isinstance(layer, torch.nn.Linear):
            layer.forward = lambda x, weight=layer.weight: HybridProduct.apply(x, weight)
    optimizer = torch.optim.AdamW(model.parameters(), cases.LEARNING_RATE, eps=cases.EPSILON, weight_decay=0.0)
    for _ in range(cases.STEPS):
        loss = model(cases.TOKENS, labels=cases.TOKENS, num_items_in_batch=cases.TOKENS.numel()).loss  # as Trainer
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


logits = {kind: cases.tiny(kind)(**inputs).logits.detach() for kind, (_, _, inputs) in cases.TINY.items()}
trained = {"losses": list(losses()), "fp8 losses": list(losses(in_fp8=True))}
report({"texts": texts(), **trained, "logits": logits, "speech": cases.speech_step("cpu")})
