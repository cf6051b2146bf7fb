"""Random programs of tiles give what the same lines give in torch. Small whole numbers make every result exact."""

import random
import runpy
from contextlib import nullcontext

import pytest
import torch

from hpex_hidet._runtime import plans
from hpex_hidet._runtime.emulator.launcher import Emulator

ROOM, LARGEST = 72, 256
"""The size of each axis that a tile can reach, and of the numbers that bfloat16 holds exactly."""
FLOATS = "float32", "bfloat16", "float16"
HEAD = """\
import torch
from hpex_hidet.script import *
@kernel
def mine(x, y, whole, out, turns):
    for _ in parallel(1, threads={}):
"""


class Eager:
    """The vocabulary of tiles, in torch."""

    def __init__(self, value):
        self.value = value.value if isinstance(value, Eager) else torch.as_tensor(value).double()

    T = property(lambda self: Eager(self.value.T))

    def to(self, dtype):
        return Eager(self.value.to(dtype))

    def sum(self, axis):
        return Eager(self.value.sum(axis, keepdim=True))

    def max(self, axis):
        return Eager(self.value.amax(axis, keepdim=True))


for _name in "add", "sub", "mul", "matmul", "gt":
    setattr(Eager, f"__{_name}__", lambda a, b, name=_name: Eager(getattr(torch, name)(a.value, Eager(b).value)))


class Padded:
    """A matrix whose slices are tiles."""

    def __init__(self, tensor):
        self.shape, self.value = tensor.shape, torch.zeros(2 * ROOM, 2 * ROOM, dtype=torch.float64)
        self[: len(tensor), : tensor.shape[1]] = Eager(tensor.cpu())

    def __getitem__(self, index):
        return Eager(self.value[index].clone())

    def __setitem__(self, index, tile):
        self.value[index] = tile.value
        self.value[self.shape[0] :] = self.value[:, self.shape[1] :] = 0

    @property
    def inside(self):
        return self.value[: self.shape[0], : self.shape[1]]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sizes = self.random.sample([3, 8, 16, 19, 32, 40], 2)
        self.variables = {}

    def pick(self, *choices):
        return self.random.choice(choices)

    def shape(self):
        return self.pick(*self.sizes * 3, 1), self.pick(*self.sizes * 3, 1)

    def window(self, tensor, shape):
        top, left = (self.pick(0, 0, 8, 5, 30) for _ in shape)
        return f"{tensor}[{top} : {top + shape[0]}, {left} : {left + shape[1]}]"

    def leaf(self, shape):
        names = [name for name, own in self.variables.items() if own == shape]
        names += [f"{name}.T" for name, own in self.variables.items() if own == shape[::-1]]
        loads = [self.window(tensor, shape) for tensor in "xy"]
        return self.pick(*names, *loads, self.window(self.pick(*"xy"), shape[::-1]) + ".T")

    def tile(self, shape, depth):
        """The source of a tile of floats."""
        if not depth:
            return self.leaf(shape)
        (rows, columns), inner = shape, self.shape()[0]

        def part(*own):
            return self.tile(own, self.random.randrange(depth))

        def broadcast():
            return part(*self.pick(shape, shape, (1, columns), (rows, 1), (1, 1)))

        def product():
            return f"{part(rows, inner)} @ {part(inner, columns)}"

        forms = [
            lambda: f"({part(*shape)} {self.pick(*'+-*')} {broadcast()})",
            lambda: f"({product()})",
            lambda: f"({product()} + {broadcast()})",
            lambda: f"({part(*shape)} + {product()})",
            lambda: f"{part(columns, rows)}.T",
            lambda: f"{part(*shape)}.to(torch.{self.pick(*FLOATS)})",
            lambda: f"where({self.window('whole', shape)} > arange({rows}).T - 2, {broadcast()}, -1.0)",
            lambda: f"({part(rows, inner)}.{self.pick('sum', 'max')}(1) + {part(inner, columns)}.max(0))",
        ]
        return self.pick(*forms)()

    def statement(self):
        name, shape = self.pick(*self.variables.items())
        forms = [
            lambda: f"{name} = {self.tile(shape, 2)}.to(torch.float32)",
            lambda: f"{name} += {self.tile(shape, 2)}",
            lambda: f"{self.window(self.pick(*'xy'), shape)} {self.pick('=', '+=')} {self.tile(shape, 2)}",
        ]
        return self.pick("", "for turn in range(turns):\n    ", "if turns > 1:\n    ") + self.pick(*forms)()


def in_torch(lines, tensors):
    """The tensors afterwards, or None if some number grew too large."""
    padded = {name: Padded(tensor) for name, tensor in tensors.items()}
    names = {**padded, "torch": torch, "turns": 2, "arange": lambda count: Eager(torch.arange(count)[None])}
    names["where"] = lambda mask, a, b: Eager(torch.where(mask.value != 0, a.value, b))
    for line in lines:
        exec(line, names)
        if any(each.value.abs().max() > LARGEST for each in names.values() if isinstance(each, Eager | Padded)):
            return None
    return {name: each.inside for name, each in padded.items()}


def program(writer, tensors):
    lines = []
    for name in "abc":
        shape = writer.shape()
        lines.append(f"{name} = {writer.leaf(shape)}.to(torch.float32)")
        writer.variables[name] = shape
    while len(lines) < 9:
        if in_torch([*lines, line := writer.statement()], tensors):
            lines.append(line)
    for (name, (rows, columns)), (top, left) in zip(writer.variables.items(), [(0, 0), (0, 40), (40, 0)], strict=True):
        lines.append(f"out[{top} : {top + rows}, {left} : {left + columns}] = {name}")
    return lines


def matrix(make, writer, dtype):
    rows, columns = writer.pick((48, 48), (48, 48), (37, 45))
    whole = (make.normal(2 * ROOM, 2 * ROOM, dtype=torch.float32) * 0.6).round().to(dtype)
    return writer.pick(whole, whole, whole.T, whole[1:, 3:], whole[::2, ::2])[:rows, :columns]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_a_random_program(make, backend, tmp_path, seed):
    writer = Writer(seed)
    tensors = {name: matrix(make, writer, getattr(torch, writer.pick(*FLOATS, "float32"))) for name in "xy"}
    tensors["whole"] = matrix(make, writer, writer.pick(torch.int8, torch.int64, torch.bool))
    tensors["out"] = make.normal(80, 80, dtype=torch.float32).round()
    lines = program(writer, tensors)
    expected = in_torch(lines, tensors)
    body = "".join(f"        {line}\n" for line in "\n".join(lines).splitlines())
    (file := tmp_path / "mine.py").write_text(HEAD.format(writer.pick(32, 64, 128)) + body)
    with plans.override(host=Emulator("sm_90", order=seed)) if backend == "emulator" else nullcontext():
        runpy.run_path(str(file))["mine"](*tensors.values(), 2)
    for name, tensor in tensors.items():
        assert torch.equal(tensor.cpu().double(), expected[name]), f"{name} differs after\n{body}"
