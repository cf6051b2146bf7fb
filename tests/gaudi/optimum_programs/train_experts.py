"""The loss and gradients of tiny mixtures of experts. Outside Gaudi mode, this gives the references."""

import cases
import torch
from common import adapt_transformers, counted_launches, report

IN_GAUDI_MODE = hasattr(torch, "hpu")


def step(kind):
    device = "hpu" if IN_GAUDI_MODE else "cpu"
    model, tokens = cases.tiny(kind).to(device).train(), cases.TOKENS.to(device)
    with counted_launches() as launches:
        loss = model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens, use_cache=False).loss
        loss.backward()
    gradients = {name: weight.grad.cpu() for name, weight in model.named_parameters()}
    return {"loss": loss.detach().cpu(), "gradients": gradients, "launches": launches}


if IN_GAUDI_MODE:
    adapt_transformers()
report({kind: step(kind) for kind in ("mixtral", "qwen2_moe", "qwen3_moe")})
