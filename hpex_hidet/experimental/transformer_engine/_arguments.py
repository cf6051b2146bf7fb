"""Checks of plain arguments."""


def check_flag(name: str, value: object, *, optional: bool = False) -> None:
    """0 and 1 pass, as optimum-habana gives them."""
    if not (value is None and optional) and not (isinstance(value, int) and value in (0, 1)):
        raise TypeError(f"{name} must be True{', None' if optional else ''} or False, got {value!r}")


def check_callable(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, got {type(value).__name__}")
