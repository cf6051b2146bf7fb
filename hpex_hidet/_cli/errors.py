from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """A mistake that the user can put right. It is shown as one line, with no traceback."""


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error) from None
