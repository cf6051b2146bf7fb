"""An op's arguments as a record, whose fields give its schema."""

import dataclasses
import string
from collections.abc import Iterator, Sequence
from types import NoneType
from typing import Annotated, Any, Literal, Self, dataclass_transform, get_args, get_origin

import torch
from torch import Tensor

Size = Annotated[int, "SymInt"]
"""An integer that may be symbolic under `torch.compile`."""
Written = Annotated[Tensor, "written"]
"""A tensor that the op changes in place."""
Tensors = Sequence[Tensor]

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensors: "Tensor[]",
    list[Tensor]: "Tensor[]",
    Written: "Tensor({}!)",
    Size: "SymInt",
    bool: "bool",
    Sequence[bool]: "bool[]",
    int: "int",
    float: "float",
    torch.dtype: "ScalarType",
    None: "()",
}


def schema_type(annotation: Any) -> str:
    if annotation in _SCHEMA_TYPES:
        return _SCHEMA_TYPES[annotation]
    if get_origin(annotation) is Literal:
        return "str"
    if get_origin(annotation) is tuple:
        return f"({', '.join(map(schema_type, get_args(annotation)))})"
    required, optional = get_args(annotation)
    assert optional is NoneType, annotation
    return f"{schema_type(required)}?"


@dataclass_transform(eq_default=False)
class Arguments:
    """Subclass it as a dataclass. Single tensors come first, and then any lists of them. Text is a `Literal`.

    Recordings store the values in this order, so a released op keeps it.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, eq=False)

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    @classmethod
    def taken_from(cls, other: "Arguments", **rest: Any) -> Self:
        """With the fields that the other record has too."""
        own = cls.types()
        return cls(**{name: value for name, value in vars(other).items() if name in own} | rest)

    @classmethod
    def types(cls) -> dict[str, Any]:
        return {field.name: field.type for field in dataclasses.fields(cls)}  # type: ignore[arg-type]

    @classmethod
    def schema(cls) -> str:
        listed = ", ".join(f"{schema_type(kind)} {name}" for name, kind in cls.types().items())
        return listed.format(*string.ascii_lowercase)
