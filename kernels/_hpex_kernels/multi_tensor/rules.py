"""What each rule takes and gives, as plain data. The function of the same name in `maths.py` says what it computes."""

from typing import Literal, NamedTuple


class Rule(NamedTuple):
    """A row is one parameter's tensors, and a column is the tensors that have one role."""

    written: tuple[str, ...] = ()
    """The columns that are read and then overwritten."""
    read: tuple[str, ...] = ()
    cells: tuple[str, ...] = ()
    """Columns that hold one number a row."""
    settings: tuple[str, ...] = ()
    """Numbers that all rows share, besides the learning rate and the step count."""
    given: int = 0
    """How many numbers a row takes from an earlier pass."""
    measures: int = 0
    """How many numbers the pass finds for each row, by combining a term from every element."""
    combine: Literal["sum", "max"] = "sum"
    widens: str = ""
    """Another rule, which this one applies to a 16-bit first column joined with its remainder, the last written."""

    @property
    def streams(self) -> tuple[str, ...]:
        """The columns that are as long as the parameter."""
        return self.written + self.read

    @property
    def columns(self) -> tuple[str, ...]:
        return self.streams + self.cells


_MOMENTS = "exp_avg", "exp_avg_sq"
_SCALES = "exp_avg_scale", "exp_avg_sq_scale"
_CEILINGS = "ceiling1", "ceiling2"
# float32 loses most of the digits of 1 - 0.999, so the host works out each beta's complement and logarithm.
_DECAYS = "beta1", "beta2", "rest1", "rest2"
_ADAM = *_DECAYS, "log_beta1", "log_beta2", "eps", "weight_decay"
_TORCH_ADAM = *_ADAM, "grad_sign", "l2"
_LAMB_NORMS = "weight_norm", "adam_norm"
_MOMENTUM = "weight_decay", "momentum", "undamped"

RULES = {
    "adamw": Rule(("param", *_MOMENTS), ("grad",), settings=_ADAM),
    "moment_peaks": Rule((), (*_MOMENTS, "grad"), _SCALES, _DECAYS, measures=2, combine="max"),
    "scaled_adamw": Rule(("param", *_MOMENTS), ("grad",), _SCALES, (*_ADAM, *_CEILINGS, "floor2"), given=2),
    "rescale": Rule(_SCALES, settings=_CEILINGS, given=2),
    "adam": Rule(("param", *_MOMENTS), ("grad",), ("step",), _TORCH_ADAM),
    "amsgrad": Rule(("param", *_MOMENTS, "max_exp_avg_sq"), ("grad",), ("step",), _TORCH_ADAM),
    "sgd": Rule(("param",), ("grad",), settings=("weight_decay",)),
    "sgd_momentum": Rule(("param", "momentum_buffer"), ("grad",), settings=_MOMENTUM),
    "sgd_nesterov": Rule(("param", "momentum_buffer"), ("grad",), settings=_MOMENTUM),
    "adagrad": Rule(("param", "sum"), ("grad",), settings=("lr_decay", "weight_decay", "eps")),
    "lamb_moments": Rule(_MOMENTS, ("param", "grad"), settings=(*_ADAM, "max_grad_norm"), given=1, measures=2),
    "lamb": Rule(("param",), _MOMENTS, settings=(*_ADAM, "adapts"), given=2),
    "lamb_divisor": Rule(("divisor",), settings=("max_grad_norm",), given=1),
    "lamb_phase1": Rule(
        (*_MOMENTS, "adam_step"), ("param", "grad"), settings=(*_DECAYS, "eps", "weight_decay"), given=3, measures=2
    ),
    "lamb_norms": Rule(_LAMB_NORMS, given=2),
    "lamb_phase2": Rule(("param",), ("adam_step",), _LAMB_NORMS, ("adapts",)),
    "lars_squares": Rule((), ("param", "grad"), measures=2),
    "lars": Rule(("grad",), ("param",), settings=("weight_decay", "eeta", "eps"), given=2),
    "lars_skipped": Rule(("grad",), ("param",)),
    "apply_momentum": Rule(("param", "momentum_buffer"), ("grad",), settings=("momentum", "grad_sign")),
    "apply_gradient": Rule(("param",), ("grad",)),
    "squares": Rule((), ("grad",), measures=1),
    "total": Rule((), ("terms",), measures=1),
    "root": Rule(("norm",), given=1),
    "clip": Rule(("grad",), given=1),
    "moving_average": Rule(("average",), ("source",), settings=("decay", "rest")),
}

_ACCUMULATING = (
    *("adamw", "scaled_adamw", "adam", "amsgrad", "sgd", "sgd_momentum", "sgd_nesterov", "adagrad", "lamb"),
    *("apply_momentum", "apply_gradient", "moving_average"),
)
RULES |= {
    f"{name}_with_remainder": RULES[name]._replace(written=(*RULES[name].written, "remainder"), widens=name)
    for name in _ACCUMULATING
}
