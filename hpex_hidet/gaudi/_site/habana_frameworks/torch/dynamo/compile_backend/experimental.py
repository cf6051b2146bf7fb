"""Compiled autograd."""

from typing import Any

import torch._dynamo


def enable_compiled_autograd(**kwargs: Any) -> None:
    """Compiles each later `backward()` with "hpu_backend". `kwargs` go to `torch.compile`."""
    compiler = torch.compile(**{"backend": "hpu_backend", **kwargs})
    # Torch offers only a context manager, and this one is never left.
    global _region
    _region = torch._dynamo.compiled_autograd._enable(compiler)
    _region.__enter__()


_region: Any = None
