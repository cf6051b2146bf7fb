"""Timing work on a GPU that is not the current one."""

import functools
from types import SimpleNamespace

import pytest
import torch

from hpex_hidet import tuning


@functools.cache
def _type_on(index):
    facts = {"is_cuda": True, "device": torch.device("cuda", index)}
    return type("OnGpu", (torch.Tensor,), facts)


def on_gpu(index):
    return torch.ones(1).as_subclass(_type_on(index))


class Gpus:
    """Stands in for `torch.cuda`, and notes which GPU each call reaches."""

    def __init__(self):
        self.current, self.used = [0], set()

    def device(gpus, gpu):
        class Guard:
            def __enter__(self):
                gpus.current.append(gpu.index)

            def __exit__(self, *_):
                gpus.current.pop()

        return Guard()

    def _sleep(self, cycles):
        self.used.add(("spin", self.current[-1]))

    def synchronize(self, gpu=None):
        self.used.add(("wait", self.current[-1] if gpu is None else gpu.index))

    def is_initialized(self):
        return True

    def Event(self, enable_timing):
        def record():
            self.used.add(("record", self.current[-1]))

        return SimpleNamespace(record=record, query=lambda: False, synchronize=lambda: None, elapsed_time=lambda end: 1)


@pytest.fixture
def gpus(monkeypatch):
    gpus = Gpus()
    for name in ("device", "_sleep", "synchronize", "is_initialized", "Event"):
        monkeypatch.setattr(torch.cuda, name, getattr(gpus, name))
    return gpus


@pytest.mark.parametrize("arguments", [(), (on_gpu(1),)], ids=["by the result", "by an argument"])
def test_events_are_recorded_on_the_tensors_gpu(gpus, arguments):
    def contender(*given):
        assert gpus.current[-1] == 0
        return None if given else on_gpu(1)

    assert tuning.benchmark({"ours": contender}, arguments, seconds=0).seconds[""]["ours"] > 0
    assert gpus.used == {("spin", 1), ("record", 1)}


@pytest.mark.parametrize(
    ("results", "waited_for"),
    [([on_gpu(1), on_gpu(2)], {1, 2}), ([(on_gpu(1), on_gpu(2))], {1, 2}), ([torch.ones(1), on_gpu(1)], {1})],
    ids=["a GPU each", "two GPUs at once", "the host and a GPU"],
)
def test_work_in_several_places_is_timed_until_all_have_finished(gpus, results, waited_for):
    contenders = {str(number): functools.partial(results.__getitem__, number) for number in range(len(results))}
    tuning.benchmark(contenders, seconds=0, check=False)
    assert gpus.used == {("wait", index) for index in waited_for}
