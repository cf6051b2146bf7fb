"""`place` on batches: tensors in containers of any kind."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict, deque, namedtuple
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from helpers import property_test
from hpex_hidet import place
from two_devices import (
    CPU,
    other_device,  # noqa: F401
)

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    first: object
    second: object


class Rows(list):
    pass


def by_key(kind):
    return lambda first, second: kind({"a": first, "b": second}), lambda made: (made["a"], made["b"])


def by_index(kind):
    return lambda *items: kind(items), tuple


def by_attribute(kind):
    return lambda first, second: kind(first=first, second=second), lambda made: (made.first, made.second)


CONTAINERS = [
    *map(by_key, [dict, OrderedDict, functools.partial(defaultdict, list), MappingProxyType]),
    *map(by_index, [tuple, list, deque, Rows, torch.return_types.max]),
    *map(by_attribute, [Pair, Record, SimpleNamespace]),
]
SHAPES = st.recursive(
    st.sampled_from(["tensor", "text", None, 3]),
    lambda inner: st.tuples(st.sampled_from(CONTAINERS), inner, inner),
    max_leaves=8,
)


@property_test(shape=SHAPES)
def test_a_nested_batch_keeps_its_form_and_the_original_is_untouched(shape, other):
    def build(shape):
        if isinstance(shape, tuple):
            return shape[0][0](build(shape[1]), build(shape[2]))
        return torch.rand(2) if shape == "tensor" else shape

    def compare(shape, original, placed):
        assert type(placed) is type(original)
        if isinstance(shape, tuple):
            for parts in zip(shape[1:], shape[0][1](original), shape[0][1](placed), strict=True):
                compare(*parts)
        elif shape == "tensor":
            assert (original.device, placed.device, placed.tolist()) == (CPU, other, original.tolist())
        else:
            assert placed is original

    batches = [build(shape)]
    placed = place(batches, accelerator="hpu")
    compare(shape, batches[0], placed[0])
    assert place(placed, accelerator="hpu") is placed


def test_the_containers_of_transformers(other):
    from transformers import BatchEncoding
    from transformers.utils import ModelOutput

    @dataclasses.dataclass
    class Output(ModelOutput):
        logits: torch.Tensor = None
        loss: torch.Tensor = None

    ids = torch.arange(3)
    encoding = BatchEncoding({"input_ids": ids, "labels": ids}, n_sequences=2)
    placed, output = place(encoding, Output(logits=ids), accelerator="hpu")
    assert (type(placed), placed.n_sequences, placed.input_ids.device) == (BatchEncoding, 2, other)
    assert placed["labels"] is placed["input_ids"] is output.logits is output["logits"]
    assert encoding["input_ids"] is ids


def test_objects_with_their_own_way_of_moving(other):
    class Graph:
        edges = torch.ones(2)

        def to(self, device):
            self.edges = self.edges.to(device)

    original = Graph()
    graph, packed = place(original, pack_sequence([torch.ones(2), torch.ones(1)]), accelerator="hpu")
    assert (graph.edges.device, original.edges.device) == (other, CPU)
    assert (packed.data.device, packed.batch_sizes.device) == (other, CPU)


def test_a_container_may_come_twice_but_not_hold_itself(other):
    model, batch = torch.nn.Linear(2, 2), {"x": torch.ones(2)}
    assert [each["x"].device for each in place([batch, batch], accelerator="hpu")] == [other, other]
    batch["rest"] = [SimpleNamespace(parent=batch)]
    with pytest.raises(ValueError, match="must not hold itself, got a dict"):
        place(model, batch, accelerator="hpu")
    assert model.weight.device == CPU
