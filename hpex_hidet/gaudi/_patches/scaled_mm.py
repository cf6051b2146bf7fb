"""`torch._scaled_mm` multiplies an FP8 result by `scale_result`, and saturates. A wider result ignores that scale.

That is what cuBLAS does. Torch divides by it on the CPU, and some of its releases drop it on CUDA.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from hpex_hidet.gaudi._patches.replacing import Function
from hpex_hidet.hpu._untraced import never_compiled

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_library = torch.library.Library("aten", "IMPL")


def _is_for_our_product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> bool:
    """Scales for blocks are left to torch, and so are arguments that it will refuse."""
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0] or a.dtype not in _FP8 or b.dtype not in _FP8:
        return False
    scales = (scale_a, (len(a), 1)), (scale_b, (1, b.shape[1]))
    return all(each.dtype is torch.float32 and (each.numel() == 1 or each.shape == shape) for each, shape in scales)


def _kernel(torchs: Any) -> Function:
    def scaled_mm(
        keys: torch.DispatchKeySet,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        bias: Tensor | None = None,
        scale_result: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
        **out: Tensor,
    ) -> Any:
        if scale_result is not None and (scale_result.numel() != 1 or scale_result.dtype is not torch.float32):
            given = f"{scale_result.dtype} of shape {list(scale_result.shape)}"
            raise RuntimeError(f"scale_result must be a float32 tensor of one element, got {given}")
        dtype = out["out"].dtype if out else out_dtype or a.dtype
        if dtype not in _FP8 or out_dtype not in (None, dtype):
            return torchs.call_boxed(keys, a, b, scale_a, scale_b, bias, None, out_dtype, use_fast_accum, **out)

        from hpex_hidet._ops.fp8_cast import Copy, cast  # not at the top, where it would slow every `import torch`
        from hpex_hidet._ops.fp8_gemm import fp8_gemm

        if _is_for_our_product(a, b, scale_a, scale_b):
            terms = scale_a, scale_b, None if bias is None else bias.reshape(b.shape[1])
            product = fp8_gemm(a, b, *terms, out_dtype=torch.float32)
        else:  # bfloat16 is the one dtype that every kind of scale gives
            product = torch._scaled_mm(a, b, scale_a, scale_b, bias, None, torch.bfloat16, use_fast_accum).float()
        result = cast(product, Copy(dtype, scale_result)).first
        return out["out"].resize_(result.shape).copy_(result) if out else result

    return never_compiled(scaled_mm)


def install() -> None:
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for key in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):
            for operator in (torch.ops.aten._scaled_mm.default, torch.ops.aten._scaled_mm.out):
                _library.impl(operator, _kernel(torch.library.get_kernel(operator, key)), key, with_keyset=True)
