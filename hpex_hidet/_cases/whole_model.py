"""A whole model, patched and stock: SmolLM2-135M's configuration with random weights, so nothing is downloaded."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from hpex_hidet._cases.case import SHORT_NAMES
from hpex_hidet._cases.updates import fused_update, pytorch_update
from hpex_hidet.integrations.transformers import patch

_SMOLLM2: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100_000.0},
    "tie_word_embeddings": True,
}
_LONG_PROMPT, _SHORT_PROMPT, _NEW_TOKENS, _TRAINING_TOKENS = 2048, 512, 32, 1024

Workload = Callable[[], Tensor]


class Contest(NamedTuple):
    label: str
    patched: Workload
    peers: dict[str, Workload]
    dtype: torch.dtype
    flops: int
    """Of the products, or 0 where memory sets the limit."""


def patched_twin(model: Any) -> Any:
    """A patched copy that shares the model's weights."""
    return patch(copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}))


def next_logits(model: Any, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
    """One step of `generate`: the logits that follow the last token, and the cache with the tokens added."""
    if cache is None:
        cache = transformers.DynamicCache(config=model.config)
    # The cache goes by position, as its keyword differs between releases.
    return model(tokens, None, None, cache, use_cache=True, logits_to_keep=1).logits[:, -1], cache


def _prompt(model: Any, tokens: Tensor) -> Workload:
    return torch.no_grad()(lambda: next_logits(model, tokens)[0])


@torch.no_grad()
def _generation(model: Any, tokens: Tensor) -> Workload:
    """Every model is fed the same tokens, so that their logits can be compared."""
    _, cache = next_logits(model, tokens[:, :_SHORT_PROMPT])
    new_tokens = tokens[:, _SHORT_PROMPT : _SHORT_PROMPT + _NEW_TOKENS].split(1, dim=1)

    @torch.no_grad()
    def generate() -> Tensor:
        logits = [next_logits(model, token, cache)[0] for token in new_tokens]
        cache.crop(-_NEW_TOKENS)
        return torch.cat(logits)

    return generate


def _training(model: Any, tokens: Tensor, is_compiled: bool = False) -> Workload:
    """At a rate of 0 a step does all its work, and the next one does the same again. It returns one gradient."""
    tokens = tokens[:, :_TRAINING_TOKENS]
    update = (fused_update if model.config._attn_implementation == "hpex_hidet" else pytorch_update)(model, 0.0)

    def loss() -> Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    forward = torch.compile(loss) if is_compiled else loss

    def step() -> Tensor:
        forward().backward()
        gradient = model.model.layers[0].self_attn.k_proj.weight.grad
        update()
        return gradient

    return step


def _check(label: str, patched: Tensor, stock: Tensor, exact: Tensor) -> None:
    error, stock_error = (float((result - exact).norm() / exact.norm()) for result in (patched, stock))
    if not error <= 2 * stock_error:
        raise RuntimeError(f"{label}: the patched model errs by {error:.1e}, and the stock one by {stock_error:.1e}")


def _has_fast_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" or dtype is torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _training_flops(model: Any) -> int:
    """Three products for each linear layer, and causal attention's two forward and five backward."""
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    attention = 7 * _TRAINING_TOKENS * model.config.hidden_size * model.config.num_hidden_layers
    return _TRAINING_TOKENS * (6 * weights + attention)


def _workloads(device: torch.device, dtype: torch.dtype) -> Iterator[Contest]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        config = transformers.LlamaConfig(**_SMOLLM2)
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().to(device)
        tokens = torch.randint(config.vocab_size, (1, _LONG_PROMPT)).to(device)
    patched = patched_twin(stock)
    exact = copy.deepcopy(stock).to(torch.float64 if dtype is torch.float32 else torch.float32)
    for work, prepare in (
        (f"{_LONG_PROMPT}-token prompt", _prompt),
        (f"{_NEW_TOKENS} tokens after {_SHORT_PROMPT}", _generation),
        (f"training step on {_TRAINING_TOKENS} tokens", _training),
    ):
        if prepare is _training and not _has_fast_matmul(device, dtype):
            continue  # one step would take minutes
        label = f"SmolLM2-135M {SHORT_NAMES[dtype]}, {work}"
        run_patched, run_stock = prepare(patched, tokens), prepare(stock, tokens)
        _check(label, run_patched(), run_stock(), prepare(exact, tokens)())
        peers = {"stock": run_stock}
        if prepare is _training:
            peers["compiled"] = _training(stock, tokens, is_compiled=True)
        yield Contest(label, run_patched, peers, dtype, _training_flops(stock) if prepare is _training else 0)


def model_workloads(device: torch.device) -> Iterator[Contest]:
    """Yields each after checking the patched result against a run in a wider dtype."""
    yield from _workloads(device, torch.bfloat16)
    if device.type == "cpu":  # many have no 16-bit matmul
        yield from _workloads(device, torch.float32)
