"""What the `torch_dynamo_backends` entry point names."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule

from hpex_hidet.compiler._rewrite import rewrite


def backend(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    options = rewrite(module, {**list_mode_options(mode or "default"), **(options or {})})
    compiled: Any = compile_fx(module, inputs, config_patches=options)
    return compiled
