"""Inductor's CUDA graphs may take only ops that leave the host alone, and keep no tensor for themselves."""

import pytest
import torch
from torch._inductor.utils import is_cudagraph_unsafe_fx_node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hpex_hidet._cases.case import Inputs
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._ops._core import dispatch as registry
from hpex_hidet._runtime import plans
from tools.gpu_report.ops import results

_HOST_FUNCTIONS = {"item", "tolist", "numpy", "nonzero", "cpu", "tensor", "__bool__", "__int__", "__float__"}


def _storages(values):
    return {StorageWeakRef(t.untyped_storage()) for t in tree_leaves(values) if isinstance(t, torch.Tensor)}


class _Inside(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reasons, self.touched = set(), set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if (name := getattr(func, "__name__", "")) in _HOST_FUNCTIONS:
            self.reasons.add(f"calls {name}")
        self.touched |= _storages(result := func(*args, **(kwargs or {})))
        return result


class Watcher(TorchDispatchMode):
    """Notes why each of our ops could not be in such a graph."""

    def __init__(self):
        super().__init__()
        self.reasons = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op not in registry._implementations:
            return op(*args, **(kwargs or {}))
        if torch.Tag.dynamic_output_shape in op.tags and args[-1] is None:
            args = *args[:-1], 8  # without this size it is left out for its shape
        with torch._C._EnableTorchFunction(), _Inside() as inside:
            result = registry._implementations[op](*args)
        if not all(storage.expired() for storage in inside.touched - _storages((args, result))):
            inside.reasons.add("keeps a tensor")
        self.reasons.setdefault(op, set()).update(inside.reasons)
        return result


def is_left_out(op):
    return is_cudagraph_unsafe_fx_node(torch.fx.Graph().call_function(op))


@pytest.mark.parametrize("name", ALL_CASES)
def test_an_op_that_uses_the_host_is_tagged(name):
    with plans.override(host=plans.emulator("sm_90"), loader=plans.load_nothing), Watcher() as watcher:
        for sample in ALL_CASES[name].samples:
            results(sample, sample.arguments(Inputs("cpu")))
    assert watcher.reasons
    assert not {str(op): reasons for op, reasons in watcher.reasons.items() if reasons and not is_left_out(op)}
