"""A whole model's workloads: patched, stock, and in llama.cpp if that is installed."""

import copy
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._cases.case import SHORT_NAMES
from hpex_hidet._cases.models import LARGE, SMALL, model_and_tokens, next_logits, patched_twin
from hpex_hidet._cases.updates import fused_update, pytorch_update
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet.integrations.transformers import unpatch

_PROMPT_TOKENS, _NEW_TOKENS, _TRAINING_TOKENS = 512, 64, 1024
_SMALL_WIDTHS = "int8", "int4"
_UNRELATED = 0.8  # an error of the logits that no rounding to 4 bits explains

Workload = Callable[[], Tensor]


class Contest(NamedTuple):
    group: str
    label: str
    patched: Workload
    peers: dict[str, Workload]
    dtype: torch.dtype
    flops: int = 0
    """Of the products, where they set the limit."""
    bytes_read: int = 0
    """Of the weights and the cache, where memory sets the limit."""


def _error(result: Tensor, exact: Tensor) -> float:
    return float((result.to(exact) - exact).norm() / exact.norm())


def _check(label: str, patched: Tensor, stock: Tensor, exact: Tensor) -> None:
    if not (error := _error(patched, exact)) <= 2 * (stock_error := _error(stock, exact)):
        raise RuntimeError(f"{label}: the patched model errs by {error:.1e}, and the stock one by {stock_error:.1e}")


def _wider(model: Any) -> Any:
    return copy.deepcopy(model).to(torch.float64 if model.dtype is torch.float32 else torch.float32)


def _prompt(model: Any, tokens: Tensor) -> Workload:
    return torch.no_grad()(lambda: next_logits(model, tokens[:, :_PROMPT_TOKENS])[0][0])


@torch.no_grad()
def _decoding(model: Any, tokens: Tensor) -> Workload:
    """Plain greedy `generate`, from a cache that has the prompt. It returns the logits of its first step."""
    _, cache = next_logits(model, tokens[:, :_PROMPT_TOKENS])
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    options = {keyword: cache, "attention_mask": torch.ones_like(tokens), "do_sample": False}

    def generate() -> Tensor:
        output = model.generate(
            tokens, max_new_tokens=_NEW_TOKENS, return_dict_in_generate=True, output_logits=True, **options
        )
        cache.crop(-_NEW_TOKENS)
        return output.logits[0][0]

    return generate


def _by_llama_cpp(model: Any, width: str, tokens: list[int]) -> tuple[Workload, Workload]:
    """The same prompt and decoding. Either leaves the prompt in the cache."""
    from hpex_hidet._cases.llama_cpp_peer import LlamaCpp

    peer = LlamaCpp(model, width, _PROMPT_TOKENS + _NEW_TOKENS)

    def prompt() -> Tensor:
        peer.keep_only(0)
        return torch.tensor(peer.read(tokens[:_PROMPT_TOKENS]))

    def decode() -> Tensor:
        first = torch.tensor(logits := peer.read(tokens[_PROMPT_TOKENS:]))
        for _ in range(_NEW_TOKENS - 1):
            logits = peer.read([int(logits.argmax())])
        peer.keep_only(_PROMPT_TOKENS)
        return first

    return prompt, decode


def _has_llama_cpp(device: torch.device) -> bool:
    return device.type == "cpu" and all(map(importlib.util.find_spec, ("llama_cpp", "gguf")))


def _has_fast_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" or dtype is torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _bytes_of_a_step(model: Any) -> int:
    """With a tied head, every weight is read."""
    config, weights = model.config, {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
    cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    return sum(weights.values()) + cached * (_PROMPT_TOKENS + _NEW_TOKENS // 2)


@torch.no_grad()
def _last_logits(model: Any, tokens: Tensor) -> Tensor:
    """Those that the prompt and the first step of decoding give."""
    return model(tokens, logits_to_keep=2).logits[0]


def _inference(name: str, device: torch.device, dtype: torch.dtype) -> Iterator[Contest]:
    stock, tokens = model_and_tokens(name, dtype, device, _PROMPT_TOKENS + 1)
    for width in (None, *(_SMALL_WIDTHS if dtype is torch.bfloat16 else ())):
        model, label = patched_twin(stock, weights=width), f"{name} {width or SHORT_NAMES[dtype]}"
        plain = unpatch(copy.deepcopy(model)) if width else stock  # with the same rounded weights
        expected, exact = _last_logits(plain, tokens), _last_logits(_wider(plain), tokens)
        ours, peers = (_prompt(model, tokens), _decoding(model, tokens)), {}
        if width is None:
            peers["stock"] = _prompt(stock, tokens), _decoding(stock, tokens)
        if _has_llama_cpp(device):
            peers["llama.cpp"] = _by_llama_cpp(stock, width or DTYPE_NAMES[dtype], tokens[0].tolist())
        for number, group in enumerate([f"A prompt of {_PROMPT_TOKENS} tokens", f"The next {_NEW_TOKENS} tokens"]):
            _check(label, ours[number](), expected[number], exact[number])
            others = {peer: workloads[number] for peer, workloads in peers.items()}
            for peer, workload in others.items():
                if not _error(workload(), exact[number]) < _UNRELATED:
                    raise RuntimeError(f"{label}: {peer} computes another model")
            bytes_read = number * _NEW_TOKENS * _bytes_of_a_step(model)
            yield Contest(group, label, ours[number], others, dtype, bytes_read=bytes_read)


def _training_step(model: Any, tokens: Tensor, is_compiled: bool = False) -> Workload:
    """At a rate of 0 a step does all its work, and the next one does the same again. It returns one gradient."""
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


def _training_flops(model: Any) -> int:
    """Three products for each linear layer, and causal attention's two forward and five backward."""
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    attention = 7 * _TRAINING_TOKENS * model.config.hidden_size * model.config.num_hidden_layers
    return _TRAINING_TOKENS * (6 * weights + attention)


def _training(device: torch.device, dtype: torch.dtype) -> Contest:
    stock, tokens = model_and_tokens(SMALL, dtype, device, _TRAINING_TOKENS)
    label, ours, peers = f"{SMALL} {SHORT_NAMES[dtype]}", _training_step(patched_twin(stock), tokens), {}
    if _has_fast_matmul(device, dtype):  # or one step would take minutes
        peers = {"stock": _training_step(stock, tokens), "compiled": _training_step(stock, tokens, is_compiled=True)}
        _check(label, ours(), peers["stock"](), _training_step(_wider(stock), tokens)())
    return Contest(f"A training step on {_TRAINING_TOKENS:,} tokens", label, ours, peers, dtype, _training_flops(stock))


def small_model(device: torch.device) -> Iterator[Contest]:
    """Yields each after checking our result beside the stock model's, against a run in a wider dtype."""
    for dtype in [torch.bfloat16, torch.float32] if device.type == "cpu" else [torch.bfloat16]:
        yield from _inference(SMALL, device, dtype)
        yield _training(device, dtype)


def large_model(device: torch.device) -> Iterator[Contest]:
    return _inference(LARGE, device, torch.bfloat16)
