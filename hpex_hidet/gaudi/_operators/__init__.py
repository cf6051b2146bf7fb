"""`torch.ops.hpu`. Callers use keywords and probe with `hasattr`, so the names are Gaudi's and each operator works.

An operator is a function over our own ops, from which it has its gradient, its fake and its devices.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

_NORM = "(Tensor data_in, Tensor gamma, float epsilon) -> (Tensor, Tensor)"
_NORM_BACKWARD = (
    "(Tensor grad_in, Tensor data_in, Tensor gamma, Tensor inverse_rms, bool use_stages, int bwd_mode)"
    " -> (Tensor, Tensor)"
)
_ROTATION = "Tensor sin, Tensor cos, Tensor? position_ids, int offset, int mode"

_SCHEMAS = {
    "rms_norm": {
        "rms_norm": _NORM,
        "rms_norm_fast": _NORM,
        "rms_norm_backward": _NORM_BACKWARD,
        "rms_norm_fast_backward": _NORM_BACKWARD,
    },
    "rope": {
        "rotary_pos_embedding": f"(Tensor input, {_ROTATION}) -> Tensor",
        "rotary_pos_embedding_backward": f"(Tensor grad_in, {_ROTATION}) -> Tensor",
    },
    "softmax": {"custom_softmax": "(Tensor input, int flavor) -> Tensor"},
}
"""For each module of this package, its functions."""


def _imported_on_first_call(module: str, name: str) -> Callable[..., Any]:
    """Importing the ops would add tens of milliseconds to every `import torch`."""
    load = functools.cache(lambda: getattr(importlib.import_module(f"{__name__}.{module}"), name))
    return lambda *arguments: load()(*arguments)


@functools.cache  # which also keeps the library, and so its operators, alive
def install() -> torch.library.Library:
    library = torch.library.Library("hpu", "FRAGMENT")
    for module, schemas in _SCHEMAS.items():
        for name, schema in schemas.items():
            library.define(name + schema)
            library.impl(name, _imported_on_first_call(module, name), "CompositeImplicitAutograd")
    return library
