"""What transformers and PyTorch give by themselves, outside Gaudi mode."""

import cases
import torch
from common import report


def texts():
    model, tokenizer = cases.smollm2()
    return cases.continuations(model, tokenizer, tokenizer(cases.PROMPTS, return_tensors="pt", padding=True))


def losses():
    model = cases.tiny("llama")
    optimizer = torch.optim.AdamW(model.parameters(), cases.LEARNING_RATE, eps=cases.EPSILON, weight_decay=0.0)
    for _ in range(cases.STEPS):
        loss = model(cases.TOKENS, labels=cases.TOKENS, num_items_in_batch=cases.TOKENS.numel()).loss  # as Trainer
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


logits = {kind: cases.tiny(kind)(**inputs).logits.detach() for kind, (_, _, inputs) in cases.TINY.items()}
report({"texts": texts(), "losses": list(losses()), "logits": logits, "speech": cases.speech_step("cpu")})
