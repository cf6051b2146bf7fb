"""Bad values that a CPU kernel finds as it works, so that good ones cost the host no checks."""

from collections.abc import Callable, Sequence
from typing import Any

from hpex_hidet._runtime.device import Fault
from hpex_hidet._runtime.plans import Plan


class RaisingPlan(Plan[Any]):
    """Each launch gets a new `Fault` in place of every None that it names.

    If the kernel sets it, `explain` gets the launch's tensors in the program's order, and raises.
    """

    def __init__(self, plan: Plan[Any], explain: Callable[..., None]) -> None:
        vars(self).update(vars(plan), binding=plan.binding)
        self._explain = explain

    def start(self, tensors: Sequence[Any], scalars: Sequence[float]) -> None:
        fault = Fault()
        super().start([fault if tensor is None else tensor for tensor in tensors], scalars)
        if fault.value:
            self._explain(*tensors)
