"""How the copy engine (TMA) sees a tensor. A stage gets one such map for each that its body describes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hpex_hidet._runtime.program import Stage

MAX_RANK = 5


class TensorMap(NamedTuple):
    """The innermost axis comes first. It is dense, and a box's rows are swizzled over their whole length."""

    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, so the first is the size of an item."""
    box: tuple[int, ...]

    @property
    def pitch(self) -> int:
        return self.box[0] * self.strides[0]

    @property
    def is_legal(self) -> bool:
        """Whether the driver would encode it."""
        return (
            len(self.sizes) <= MAX_RANK
            and self.address > 0
            and all(0 <= step < 1 << 40 and step % 16 == 0 for step in (self.address % 16, *self.strides[1:]))
            and all(0 < size <= 1 << 32 for size in self.sizes)
            and all(0 < size <= 256 for size in self.box)
            and self.pitch in (32, 64, 128)
        )


def map_describer(stage: Stage) -> Callable[[Sequence[Any]], list[TensorMap]]:
    """A function from the program's arguments to the stage's maps."""
    listed = ", ".join(f"TensorMap{fields}" for fields in stage.tensor_maps)
    return eval(f"lambda a: [{listed}]", {"__builtins__": {}, "TensorMap": TensorMap})
