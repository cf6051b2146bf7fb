"""Under `torch.compile`, a tensor gives the answers about its device that it gives in eager code."""

from types import ModuleType
from typing import Any

from hpex_hidet._runtime import sides
from hpex_hidet.gaudi import _callers
from hpex_hidet.gaudi._patches.device_objects import is_card
from hpex_hidet.gaudi._patches.replacing import Function, assign, patch_on_import
from hpex_hidet.gaudi._patches.tensor_answers import cards_answer
from hpex_hidet.gaudi._sides import compiled


def _answering(answer: Function) -> Function:
    """Dynamo's handler of one attribute, whose value is `answer(device)`."""

    def handler(tensor: Any, tracer: Any) -> Any:
        from torch._dynamo.variables import ConstantVariable

        if (device := tensor.device) is None:
            return None
        has_a_side = sides.are_apart and device.type == "cpu"
        return ConstantVariable.create(answer(compiled.side_of(tensor.as_proxy().node) if has_a_side else device))

    return handler


def _flag(name: str) -> Function:
    def answer(device: Any) -> bool:
        is_told_of_a_gaudi = (name == "is_hpu" or _callers.traced_question()) and is_card(device)
        return cards_answer(name) if is_told_of_a_gaudi else device.type == name.removeprefix("is_")

    return answer


def _patch_dynamo(module: ModuleType) -> None:
    assign(module.TensorVariable, "method_attr_device", _answering(lambda device: device))
    for name in ("is_cpu", "is_cuda", "is_hpu"):  # it looks for a handler by the attribute's name
        setattr(module.TensorVariable, f"method_attr_{name}", _answering(_flag(name)))


def install() -> None:
    patch_on_import("torch._dynamo.variables.tensor", _patch_dynamo)
