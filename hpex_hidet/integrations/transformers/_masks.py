"""The function that makes a model's mask. It follows the contract of transformers' "sdpa", with one more form.

| None | Nothing is hidden, or a top-left causal triangle says it all |
| bool `[batch, 1, queries, keys]` | As for "sdpa" |
| int32 `[batch, 1, tokens, 2 or 3]` | Each query's span of keys; then, if padding has gaps, which keys are real |

The last is one tensor of rank 4 because transformers passes only such a mask on untouched. It goes to the families
whose attention we know, in which every query's keys lie in one run around its own position.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function, sdpa_mask

from hpex_hidet._ops._core import capture
from hpex_hidet._ops.attention import spans
from hpex_hidet.integrations.transformers._modules import FAMILIES

_MODEL_TYPES = tuple(family.lower() for family in FAMILIES)
_FEW_QUERIES = 16  # their mask is small, and the decoding kernel takes no spans

Rule = Callable[..., Any]
"""From indices of the batch, head, query and key, which broadcast, to whether that key is visible."""


class _Origin(NamedTuple):
    """What a mask was made from. All layers share it, so each other form of it is made once."""

    arguments: dict[str, Any]
    forms: dict[str, Tensor | None]


_origins = WeakIdKeyDictionary()


def make_mask(**arguments: Any) -> Tensor | None:
    mask = _our_mask(**arguments)
    if mask is not None and not torch.compiler.is_compiling():
        _origins[mask] = _Origin(arguments, {})
    return mask


def _our_mask(*, config: Any = None, mask_function: Rule = causal_mask_function, **options: Any) -> Tensor | None:
    if _needs_eager_masks(type(config)):
        raise NotImplementedError(
            f'hpex_hidet\'s attention serves models that support "sdpa", and {config.model_type} does not; '
            'use attn_implementation="eager"'
        )
    queries = options["q_length"] if "q_length" in options else len(options["cache_position"])
    is_known = getattr(config, "model_type", None) in _MODEL_TYPES and not options.get("use_vmap")
    if not is_known or not _FEW_QUERIES < queries <= options["kv_length"] or _adds_keys(mask_function):
        return sdpa_mask(config=config, mask_function=mask_function, **options)

    indices: list[Tensor] = []

    def hide_nothing(*index: Tensor) -> Tensor:
        indices.extend(index)
        return torch.ones_like(index[3], dtype=torch.bool)

    # Transformers works out the offsets and whether any mask is needed. With this rule, it only broadcasts the padding.
    if (padding := sdpa_mask(config=config, mask_function=hide_nothing, **options)) is None:
        return None
    visible = _spans_of(mask_function, *indices)
    return visible if options.get("attention_mask") is None else _with_padding(visible, padding[:, :, 0])


def _holds_spans(mask: Tensor | None, queries: int) -> TypeGuard[Tensor]:
    return mask is not None and mask.dtype is torch.int32 and queries > _FEW_QUERIES and mask.shape[-1] in (2, 3)


def unpack(mask: Tensor | None, queries: int) -> tuple[Tensor | None, Tensor | None]:
    """Attention's mask and spans."""
    if not _holds_spans(mask, queries):
        return mask, None  # a caller's own mask of integers goes on to be refused
    return mask[:, :, None, :, 2].bool() if mask.shape[3] == 3 else None, mask[:, :, :queries, :2]


def is_known(mask: Tensor | None) -> bool:
    """False for a caller's own mask, or for a copy of ours."""
    return mask is None or (not torch.compiler.is_compiling() and mask in _origins)


def for_flash_attention(mask: Tensor | None, name: str) -> Tensor | None:
    """For a known mask, what transformers would have made in its place."""
    if mask is None:
        return None
    arguments, forms = _origins[mask]
    if name not in forms:
        forms[name] = ALL_MASK_ATTENTION_FUNCTIONS[name](**arguments)
    return forms[name]


def for_sdpa(mask: Tensor | None, queries: int, keys: int) -> Tensor | None:
    if not _holds_spans(mask, queries):
        return mask
    forms = _origins[mask].forms if is_known(mask) else {}
    if "sdpa" not in forms:
        real, visible = unpack(mask, queries)
        assert visible is not None
        forms["sdpa"] = spans.as_mask(visible, keys) if real is None else spans.as_mask(visible, keys) & real
    return forms["sdpa"]


def spans_of_positions(position_ids: Tensor) -> Tensor | None:
    """For one row, in which a sequence starts wherever the lowest position comes again."""
    positions = position_ids.flatten()
    is_first, index = positions == positions.min(), torch.arange(len(positions), device=positions.device)
    if _can_read_values(is_first) and not is_first[1:].any():
        return None
    return spans.between((index * is_first).cummax(0).values, torch.full_like(index, len(index)))[None, None]


def _adds_keys(rule: Rule) -> bool:
    """Whether the rule is a union, as for blocks of tokens that see each other. Its keys need not be one run."""
    if torch.compiler.is_compiling() or rule.__name__ != "and_mask":  # Dynamo cannot look into a closure
        return rule.__name__ == "or_mask"
    return any(map(_adds_keys, inspect.getclosurevars(rule).nonlocals["mask_functions"]))


def _spans_of(rule: Rule, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Finds both ends of each query's run of keys by bisection, whatever windows and packing the rule combines."""
    keys, offset = key.shape[3], key[..., :1]
    own = (query - offset).expand(len(batch), 1, -1, 1)
    if rule is causal_mask_function:
        return spans.between(torch.zeros_like(own[..., 0]), own[..., 0] + 1)
    ends, directions, step = own.expand(-1, -1, -1, 2), 2 * torch.arange(2, device=key.device) - 1, 1
    while 2 * step < keys:
        step *= 2
    while step:
        further = (ends + step * directions).clamp(0, keys - 1)
        ends, step = further.where(rule(batch, head, query, further + offset), ends), step // 2
    return spans.between(ends[..., 0], ends[..., 1] + 1)


def _with_padding(visible: Tensor, real: Tensor) -> Tensor:
    """`real` is `[batch, 1, keys]`."""
    keys = real.shape[2]
    first, end = real.int().argmax(2, keepdim=True), keys - real.flip(2).int().argmax(2, keepdim=True)
    visible = spans.intersection(visible, spans.between(first, end))
    if _can_read_values(real) and torch.equal(real.sum(2, keepdim=True), end - first):
        return visible
    return torch.cat([torch.nn.functional.pad(visible, (0, 0, 0, keys - visible.shape[2])), real[..., None].int()], 3)


def _can_read_values(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch._C._is_tracing() or tensor.is_meta:
        return False
    return not capture.is_under_way()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _needs_eager_masks(config_class: type) -> bool:
    """Transformers lets any model ask for us, even one whose own code takes a missing mask to mean "not causal"."""
    return _lacks_sdpa(config_class)


@functools.cache
def _lacks_sdpa(config_class: type) -> bool:
    models = [model for model in _descendants(PreTrainedModel) if model.config_class is config_class]
    return bool(models) and not any(model._supports_sdpa for model in models)


def _descendants(base: type) -> Iterator[Any]:
    child: type
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)
