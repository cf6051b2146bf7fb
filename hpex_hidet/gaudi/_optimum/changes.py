"""What a repair is made of. Each change quotes the faulty code, and is made only where that is still found."""

import functools
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

PACKAGE = "optimum.habana.transformers"


class Change:
    def __init__(self, places: str, fault: str) -> None:
        """Each word of `places` is a family of models, or a module such as `.trainer`. Quotes ignore white space."""
        self.modules = [
            PACKAGE + (place if place.startswith(".") else f".models.{place}.modeling_{place}")
            for place in places.split()
        ]
        self.fault = re.compile(r"\s*".join(map(re.escape, re.findall(r"\w+|\S", fault))))


class Edit(Change):
    """Replaces the code wherever it occurs. In `mended`, `{}` is that code and `_repairs` is the package of repairs."""

    def __init__(self, places: str, fault: str, mended: str) -> None:
        super().__init__(places, fault)
        self.mended = mended

    def applied_to(self, source: str) -> str:
        def replacement(found: re.Match[str]) -> str:
            code = self.mended.replace("{}", found[0])
            return code + "\n" * (found[0].count("\n") - code.count("\n"))  # tracebacks keep their line numbers

        return self.fault.sub(replacement, source)


class Wrap(Change):
    """Sends the calls of a function or method to `wrapper`, with the original as the first argument."""

    def __init__(self, places: str, fault: str, name: str, wrapper: Callable[..., Any]) -> None:
        super().__init__(places, fault)
        self.name, self.wrapper = name, wrapper

    def apply_to(self, module: ModuleType) -> None:
        *classes, name = self.name.split(".")
        owner = functools.reduce(getattr, classes, module)
        original, wrapper = getattr(owner, name), self.wrapper

        @functools.wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        setattr(owner, name, staticmethod(wrapped) if isinstance(vars(owner).get(name), staticmethod) else wrapped)
