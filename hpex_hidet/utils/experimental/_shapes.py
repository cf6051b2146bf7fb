"""The shapes of a loader's batches."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any


def shapes_in(value: Any, outer: tuple[int, ...] = ()) -> Hashable:
    """The shapes of the tensors and arrays in `value`, nested as they are. Anything else is None."""
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return tuple(shape)
    if id(value) in outer or not isinstance(value, Mapping | list | tuple):
        return None
    outer = *outer, id(value)
    if isinstance(value, Mapping):
        return tuple((key, shapes_in(item, outer)) for key, item in value.items())
    return tuple(shapes_in(item, outer) for item in value)


def _check_is_loader(dl: object) -> None:
    if not isinstance(dl, Iterable) and not hasattr(dl, "__getitem__"):
        raise TypeError(f"dl must be an iterable of batches, got {type(dl).__name__}")


def data_dynamicity(dl: Iterable[Any]) -> dict[Hashable, int]:
    """Goes through the loader once, then prints and returns how many batches had each shape, commonest first."""
    _check_is_loader(dl)
    histogram = dict(Counter(map(shapes_in, dl)).most_common())
    print(f"Number of unique shapes: {len(histogram)}")
    for shapes, count in histogram.items():
        print(f"{count:>8}  {shapes}")
    return histogram


def _like_the_first(dl: Iterable[Any], maxlen: int) -> Iterator[Any]:
    wanted, count = None, 0
    for batch in dl if maxlen else ():
        if count == 0:
            wanted = shapes_in(batch)
        if shapes_in(batch) == wanted:
            yield batch
            if (count := count + 1) == maxlen:
                return


def const_shape_dataloader(dl: Iterable[Any], maxlen: int) -> Iterator[Any]:
    """Up to `maxlen` batches with the shapes of the first, to time a model as if its data had one shape."""
    _check_is_loader(dl)
    if not isinstance(maxlen, int) or maxlen < 0:
        raise ValueError(f"maxlen must be an int of at least 0, got {maxlen!r}")
    return _like_the_first(dl, maxlen)
