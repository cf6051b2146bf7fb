"""A view of a config that asks for our attention.

It shares every other attribute with the config, so an edit through either, or through a parent's `text_config`, reaches
the model as it did before `patch`. Another model with the same config keeps the attention that it had.
"""

import copy
import functools
from typing import Any

from hpex_hidet.integrations.transformers._attention import NAME

_FIELD = "_attn_implementation_internal"


class View:
    __slots__ = ("_replaced", "_stock")
    _stock: Any
    _replaced: tuple[str | None, ...]
    """The config's own attention, for as long as ours stands in for it. Empty once the model has asked for another."""

    def __init_subclass__(cls) -> None:
        """Transformers would make a new dataclass of it."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        """`type(model.config)(...)` makes a plain config."""
        return cls.__bases__[1](*arguments, **keywords)

    @property
    def _attn_implementation_internal(self) -> str | None:
        own: str | None = self._stock._attn_implementation_internal
        return NAME if own in self._replaced and not self._stock.output_attentions else own

    @_attn_implementation_internal.setter
    def _attn_implementation_internal(self, name: str | None) -> None:
        if name != NAME:
            vars(self)[_FIELD] = name
        self._replaced = (vars(self)[_FIELD],) if name == NAME else ()

    def __eq__(self, other: object) -> bool:
        return bool(self._stock == stock_of(other))

    def __copy__(self) -> Any:
        return view_of(copy.copy(self._stock), self._replaced)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return view_of, (self._stock, self._replaced)


@functools.cache
def _view_class(stock: type) -> type:
    """The Auto classes find a config's models by its name, and `save_pretrained` a custom one's code by its module."""
    return type(stock.__name__, (View, stock), {"__module__": stock.__module__})


def view_of(config: Any, replaced: tuple[str | None, ...]) -> Any:
    """Pickles of patched models name this function."""
    view: Any = object.__new__(_view_class(config.__class__))
    for name, value in ("__dict__", vars(config)), ("_stock", config), ("_replaced", replaced):
        object.__setattr__(view, name, value)
    return view


def stock_of(config: Any) -> Any:
    return config._stock if isinstance(config, View) else config
