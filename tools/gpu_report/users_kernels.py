"""Users' kernels: the examples, and more for what they lack. Only these checks import Hidet."""

import math
import runpy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._cli.check import check_sample
from hpex_hidet._runtime.isolation import Finding
from tools.gpu_report import vocabulary
from tools.gpu_report.programs import EXAMPLES


def example(name: str) -> Any:
    return runpy.run_path(str(EXAMPLES / "kernels" / f"{name}.py"))[name]


def _add(make: Inputs) -> Sample:
    arguments = make.normal(37, 1, 100, dtype=torch.bfloat16), make.normal(5, 100, dtype=torch.bfloat16)
    return Sample("", example("add"), torch.add, lambda _: arguments, gradients=(0, 1))


def _relu(make: Inputs) -> Sample:
    relu, backend = example("relu"), "inductor" if make.device.type == "cuda" else "aot_eager"
    function = torch.compile(lambda x: -relu(x, 0.25), backend=backend, fullgraph=True)
    return Sample("", function, lambda x: -torch.threshold(x, 0.25, 0.0), lambda _: [make.normal(37, 100)], (0,))


def _topk(make: Inputs) -> Sample:
    return Sample("", example("topk"), torch.topk, lambda _: (make.normal(300, 50), 3))


def _into_new(kernel: Callable[..., None], *shape: int) -> Callable[..., Tensor]:
    def function(first: Tensor, *rest: Any) -> Tensor:
        kernel(first, *rest, result := first.new_empty(shape))
        return result

    return function


def _matmul(make: Inputs) -> Sample:
    """Whole numbers, whose sums are exact in any order."""
    a, b = (make.integers(*shape, below=9).float() for shape in ((70, 50), (50, 90)))
    return Sample("", _into_new(example("matmul"), 70, 90), torch.matmul, lambda _: (a, b), is_exact=True)


def _softmax(make: Inputs) -> Sample:
    from hpex_hidet.script import kernel, parallel

    @kernel
    def softmax(x: Any, y: Any) -> None:
        for i in parallel(x.shape[0]):
            top = max(x[i, j] for j in parallel(x.shape[1]))
            total = sum(math.exp(x[i, j] - top) for j in parallel(x.shape[1]))
            for j in parallel(x.shape[1]):
                y[i, j] = math.exp(x[i, j] - top) / total

    return Sample("", _into_new(softmax, 9, 1000), lambda x: x.softmax(-1), lambda _: [make.normal(9, 1000)])


def _stock(make: Inputs) -> Sample:
    from hpex_hidet import script  # isort: skip  # first, to keep Hidet's import from changing the process
    import hidet
    from hidet.lang import attrs, f32
    from hidet.lang.cuda import blockIdx, threadIdx

    matrix: Any = f32[4, 64]

    @script.kernel
    @hidet.script  # type: ignore[untyped-decorator]
    def scale(x: matrix, factor: f32, y: matrix):  # type: ignore[no-untyped-def]  # noqa: ANN202
        attrs.cuda.grid_dim, attrs.cuda.block_dim = 4, 64
        y[blockIdx.x, threadIdx.x] = x[blockIdx.x, threadIdx.x] * factor

    return Sample("", _into_new(scale, 4, 64), torch.mul, lambda _: (make.normal(4, 64), 1.5))


KERNELS = {
    "an operator that broadcasts, with its gradients": _add,
    "an operator with a backward kernel, compiled whole": _relu,
    "an operator with two outputs": _topk,
    "a GPU body with shared memory": _matmul,
    "reductions inside a block": _softmax,
    "a kernel from @hidet.script": _stock,
    **vocabulary.KERNELS,
}


def check(name: str, place: torch.device) -> Finding:
    return check_sample(KERNELS[name](Inputs(place)), place)
