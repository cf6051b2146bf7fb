import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear

from hpex_hidet._ops._core import capture, checks
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._runtime import card
from hpex_hidet.experimental.transformer_engine._arguments import check_callable, check_flag
from hpex_hidet.experimental.transformer_engine._initializer import Initializer
from hpex_hidet.experimental.transformer_engine._module import Fp8Module
from hpex_hidet.experimental.transformer_engine._parallel import Ranks
from hpex_hidet.experimental.transformer_engine._product import INPUT, SLOTS, WEIGHT, Call, Operand, Product
from hpex_hidet.experimental.transformer_engine._scaler import Step
from hpex_hidet.hpu._arguments import check_int


def _divided(name: str, features: int, ranks: int) -> int:
    if features % ranks:
        raise ValueError(f"{name} must be a multiple of the {ranks} ranks that share it, got {features}")
    return features // ranks


def _check_operands(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    for name, tensor in (("inp", input), ("weight", weight), ("bias", bias)):
        if tensor is not None:
            checks.is_tensor(name, tensor)
            checks.has_dtype(name, tensor)
            checks.is_beside(name, tensor, input)
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape [out_features, in_features], got {list(weight.shape)}")
    if input.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"inp must have shape [..., {weight.shape[1]}], got {list(input.shape)}")
    if bias is not None:
        checks.has_shape("bias", bias, weight.shape[:1])


class Linear(Fp8Module):
    """`inp @ weight.T + bias`. Under `fp8_autocast`, that product and the two of its gradients are in FP8.

    With `parallel_mode`, each rank of `tp_group` has a share of the output's features ("column") or of the input's
    ("row"), and `in_features` and `out_features` are the sizes of that share.
    """

    weight: Tensor
    bias: Tensor
    _initializer = Initializer()  # for a layer that was pickled without one

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        sequence_parallel: bool = False,
        tp_group: dist.ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: Callable[[Tensor], object] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = torch.float32,
        parallel_mode: str | None = None,
        skip_weight_param_allocation: bool = False,
        minimize_memory: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(SLOTS)
        check_int("in_features", in_features, 0, checks.MAX_EXTENT)
        check_int("out_features", out_features, 0, checks.MAX_EXTENT)
        check_int("tp_size", tp_size, 1, checks.MAX_EXTENT)
        check_callable("get_rng_state_tracker", get_rng_state_tracker)
        check_callable("init_method", init_method)
        if parallel_mode not in (None, "column", "row"):
            raise ValueError(f"parallel_mode must be None, 'column' or 'row', got {parallel_mode!r}")
        if (dtype := torch.get_default_dtype() if params_dtype is None else params_dtype) not in checks.FLOATS:
            raise TypeError(f"params_dtype must be {' or '.join(map(str, checks.FLOATS))}, got {params_dtype!r}")

        self.tp_size = tp_group.size() if isinstance(tp_group, dist.ProcessGroup) else tp_size
        self.set_tensor_parallel_group(tp_group)
        self.parallel_mode, self.sequence_parallel = parallel_mode, bool(sequence_parallel) and self.tp_size > 1
        self.in_features = _divided("in_features", in_features, self.tp_size if parallel_mode == "row" else 1)
        self.out_features = _divided("out_features", out_features, self.tp_size if parallel_mode == "column" else 1)
        self.use_bias, self.return_bias, self.minimize_memory = bool(bias), bool(return_bias), bool(minimize_memory)
        self._cached_weight: Operand | None = None
        self._initializer = Initializer(init_method, get_rng_state_tracker)

        self.register_parameter("weight", None)
        self.register_parameter("bias", None)
        if not skip_weight_param_allocation:
            default = torch.get_default_device()
            place = device if device is not None else default if default.type == "meta" else card.device()
            self.weight = nn.Parameter(torch.empty(self.out_features, self.in_features, dtype=dtype, device=place))
            del self.bias
            zeros = self.weight.new_zeros(self.out_features if self.use_bias else 0)
            self.bias = nn.Parameter(zeros) if self.use_bias else zeros
            self._fill_parameters()

    def reset_parameters(self) -> None:
        """Fills the parameters as a new layer does, and starts the scaling state again."""
        self._fill_parameters()
        self.set_extra_state(None)

    @torch.no_grad()
    def _fill_parameters(self) -> None:
        if self.weight is not None:
            self._initializer.fill(self.weight)
        if self.bias is not None:
            self.bias.zero_()

    def set_tensor_parallel_group(self, tp_group: dist.ProcessGroup | None) -> None:
        """For a layer that was made with `tp_size` alone."""
        if tp_group is not None and not isinstance(tp_group, dist.ProcessGroup):
            raise TypeError(f"tp_group must be a process group that has this rank, or None, got {tp_group!r}")
        if tp_group is not None and tp_group.size() != self.tp_size:
            raise ValueError(f"tp_group must have tp_size = {self.tp_size} ranks, got {tp_group.size()}")
        self.tp_group = tp_group

    def _share(self) -> tuple[int, int] | None:
        return (self.tp_group.rank(), self.tp_size) if self.parallel_mode and self.tp_group is not None else None

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"

    def load_fp8_meta(self, fp8_meta: object) -> None:
        super().load_fp8_meta(fp8_meta)
        self._cached_weight = None

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self._cached_weight = None  # also if the weight came without a scaling state

    def forward(
        self,
        inp: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        is_first_microbatch: bool | None = None,
    ) -> Any:
        """With `is_first_microbatch`, True keeps the weight's FP8 copy and False uses the one that was kept."""
        check_flag("is_first_microbatch", is_first_microbatch, optional=True)
        weight = self._given_or_own("weight", weight)
        bias = self._given_or_own("bias", bias) if self.use_bias else bias
        inp = self._as_floats(inp, getattr(weight, "dtype", torch.float32))
        self._check(inp, weight, bias := None if isinstance(bias, Tensor) and not bias.numel() else bias)

        ranks = self._ranks(inp)
        is_row = ranks is not None and self.parallel_mode == "row"
        if ranks and not is_row:
            inp = ranks.into_columns(inp)
        early_bias = None if is_row or self.return_bias else bias
        if self._is_plain_to_compile():
            out = linear(inp, weight, early_bias)
        else:
            out = self._product(inp, weight, early_bias, is_first_microbatch)
        if ranks and is_row:
            bias = None if bias is None else ranks.shared(bias)
            out = ranks.out_of_rows(out)
            out = out if bias is None or self.return_bias else out + bias.to(out.dtype)
        if self.return_bias:
            bias = self.bias if bias is None else bias
            return out, bias.to(out.dtype) if bias is not None and bias.numel() else out.new_empty(0)
        return out

    def _given_or_own(self, name: str, given: Tensor | None) -> Tensor:
        if given is None and (given := getattr(self, name)) is None:
            raise ValueError(f"{name} must be passed or assigned, as the layer has skip_weight_param_allocation=True")
        return given

    def _check(self, inp: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if self._settings.enabled or not isinstance(inp, Tensor):
            _check_operands(inp, weight, bias)
        if not autocast_dtype(inp):
            for name, tensor in (("weight", weight), ("bias", bias)):
                if isinstance(tensor, Tensor) and tensor.dtype is not inp.dtype:
                    raise AssertionError(f"without autocast, inp must have {name}'s {tensor.dtype}, got {inp.dtype}")

    def _ranks(self, inp: Tensor) -> Ranks | None:
        if self.parallel_mode is None or self.tp_size == 1:
            return None
        if self.tp_group is None:
            raise RuntimeError(f"with tp_size={self.tp_size}, give tp_group or call set_tensor_parallel_group()")
        if self.sequence_parallel and inp.dim() < 2:
            raise ValueError(f"with sequence_parallel, inp must have an axis of tokens, got shape {list(inp.shape)}")
        if self.sequence_parallel and self.parallel_mode == "row":
            _divided("the first axis of inp", len(inp), self.tp_size)
        return Ranks(self.tp_group, self.sequence_parallel)

    @capture.never_traced
    def _product(self, inp: Tensor, weight: Tensor, bias: Tensor | None, is_first: bool | None) -> Tensor:
        with self._step(inp.device) as step:
            if step is None:
                return linear(inp, weight, bias)
            x = inp.reshape(math.prod(inp.shape[:-1]), inp.shape[-1])
            needs_dx, needs_dw = (torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, weight))
            x8 = Operand.of(x, INPUT, step.scales, step, needs_dw)
            weight8 = self._cast_weight(weight, step, needs_dx, is_first)
            dtype = inp.dtype if inp.dtype is torch.float64 else autocast_dtype(inp) or inp.dtype
            out = Product.apply(x, weight, bias, Call(self._scaler, step, x8, weight8, dtype))
            if step.measures_forward:
                self._scaler.record(step, "FWD", (x8.amax, weight8.amax))
            return out if inp.dim() == 2 else out.view(*inp.shape[:-1], len(weight))

    def _cast_weight(self, weight: Tensor, step: Step, needs_dx: bool, is_first: bool | None) -> Operand:
        format, cached, caches = step.recipe.fp8_format, self._cached_weight, is_first is not None
        if cached and (cached.forward.copy.shape, cached.forward.copy.device) != (weight.shape, weight.device):
            cached = None
        if cached and caches and not is_first and not step.is_repeat and cached.format is format:
            step.weight_scales = cached.scales
        scales = step.scales if step.weight_scales is None else step.weight_scales
        if cached and cached.scales is scales:
            return cached
        may_train = self.training and not torch.is_inference_mode_enabled()  # autograd cannot save that mode's tensors
        for_backward = (needs_dx or (caches and may_train)) and not self.minimize_memory
        operand = Operand.of(weight, WEIGHT, scales, step, for_backward)
        if caches and not step.is_repeat:
            self._cached_weight = operand
        return operand
