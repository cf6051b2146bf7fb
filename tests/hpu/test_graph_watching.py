"""A wrapped call sees every change that the plain call would, however its code reaches the value."""

import cProfile
import logging
import sys
import types

import pytest
import torch
from torch import nn

from graphs import DEVICE, Lambda, assert_same, normal
from hpex_hidet import hpu

pytestmark = pytest.mark.filterwarnings("error:.*HPU graph")

LIBRARY = """
SCALE, TABLE, CALLS = 1, {"scale": 1}, 0

class Defaults:
    scale = 1

def _inner(x):
    return x * SCALE * TABLE["scale"] * Defaults.scale

def scaled(x):
    return _inner(x)

def counting(x):
    global CALLS
    CALLS += 1
    return x * CALLS

def closing():
    scales = [1]
    return scales, lambda x: x * scales[0]

scales, closed = closing()
"""
PROGRAM = """
import array, collections, contextvars, functools, itertools, numpy, random, threading, torch, types, weakref
from hpex_hidet import hpu

class Holder:
    scale = 1

class Table(dict):
    pass

def closing(scales):
    return hpu.make_graphed_callables(lambda x: x * scales[0], (x,))
"""

# What the program sets up, what its function returns, and a change that doubles that.
CHANGES = [
    ("", "library.scaled(x)", "library.SCALE = 2"),
    ("", "library.scaled(x)", "library.TABLE['scale'] = 2"),
    ("", "library.scaled(x)", "library.Defaults.scale = 2"),
    ("", "library.scaled(x)", "library._inner = lambda x: x * 2"),
    ("", "library.closed(x)", "library.scales[0] = 2"),
    ("", "x * library.SCALE", "library.SCALE = 2"),
    ("t = torch.ones(1)", "x * len(t)", "t.resize_(2)"),
    ("t = torch.ones(1)", "x * t.shape[0]", "t.data = torch.ones(2)"),
    ("t = torch.ones(1)", "x * (t.itemsize // 4)", "t.data = t.double()"),
    ("m = torch.nn.Module(); m.long = [1] * 5000", "x * getattr(m, 'long')[7]", "m.long[7] = 2"),
    ("m = torch.nn.Module(); m.a1 = [1] * 5000", "x * getattr(m, f'a{x.dim()}')[7]", "m.a1[7] = 2"),
    ("m = torch.nn.Module(); m.a1 = [1] * 5000", "x * vars(m)['a1'][7]", "m.a1[7] = 2"),
    ("h = [Holder()]; h[0].a1 = Holder()", "x * getattr(h[0], f'a{x.dim()}').scale", "h[0].a1.scale = 2"),
    ("b = bytearray([1])", "x * b[0]", "b[0] = 2"),
    ("b = array.array('d', [1])", "x * b[0]", "b[0] = 2"),
    ("b = numpy.array([Holder()])", "x * b[0].scale", "b[0].scale = 2"),
    ("d = {0: 1}; get = d.get", "x * get(0)", "d[0] = 2"),
    ("d = {0: 1}; view = types.MappingProxyType(d)", "x * view[0]", "d[0] = 2"),
    ("d = {0: 1}; view = d.values()", "x * sum(view)", "d[0] = 2"),
    ("d = [[collections.UserDict(a=1)]]; h = Holder(); h.d = d", "x * h.d[0][0]['a']", "d[0][0]['a'] = 2"),
    ("d = collections.OrderedDict({1: 0, 2: 0})", "x * list(d)[0]", "d.move_to_end(1)"),
    ("d = Table(); d.scale = 1", "x * d.scale", "d.scale = 2"),
    ("v = contextvars.ContextVar('v', default=1)", "x * v.get()", "v.set(2)"),
    ("v = threading.local(); v.scale = 1", "x * v.scale", "v.scale = 2"),
    ("h = Holder(); r = weakref.ref(h)", "x * r().scale", "h.scale = 2"),
    ("settings = functools.cache(lambda: Holder()); settings()", "x * settings().scale", "settings().scale = 2"),
    ("f = lambda scale=1: scale", "x * f()", "f.__defaults__ = (2,)"),
    ("f = lambda: 1", "x * f()", "f.__code__ = (lambda: 2).__code__"),
    ("f = lambda: 1; f.scale = 1", "x * f.scale", "f.scale = 2"),
    ("scales = [1]; inner = closing(scales)", "inner(x)", "scales[0] = 2"),
    ("", "torch.positive(x)", "patch(torch, 'positive', lambda x: x * 2)"),
]


@pytest.fixture
def program(monkeypatch):
    library = types.ModuleType("installed")
    library.__file__ = "/site-packages/installed.py"
    exec(compile(LIBRARY, library.__file__, "exec"), vars(library))
    monkeypatch.setitem(sys.modules, "installed", library)
    variables = {"__name__": "__main__", "library": library, "patch": monkeypatch.setattr, "x": normal(3)}
    exec(PROGRAM, variables)
    return variables


@pytest.mark.parametrize(("setup", "result", "change"), CHANGES)
def test_a_graph_follows_a_change(program, setup, result, change):
    exec(setup, program)
    model, x = hpu.wrap_in_hpu_graph(Lambda(eval(f"lambda _, x: {result}", program))), program["x"]
    assert_same([model(x), model(x)], [x, x])
    assert model.runs.count == 1
    exec(change, program)
    assert_same([model(x), model(x)], [x * 2, x * 2])
    assert model.runs.count == 2


@pytest.mark.parametrize(
    ("setup", "result"),
    [
        ("library.CALLS = 0", "library.counting(x)"),
        ("steps = itertools.count()", "x * next(steps)"),
        ("steps = (n for n in range(9))", "x * next(steps)"),
        ("own = random.Random(0)", "x * own.random()"),
        ("own = numpy.random.default_rng(0)", "x * own.random()"),
        ("seen = []; note = seen.append", "note(1) or x * len(seen)"),
    ],
)
def test_a_call_that_moves_something_on_runs_uncaptured(program, setup, result):
    function, results = eval(f"lambda x: {result}", program), []
    with pytest.warns(UserWarning, match="without an HPU graph"):
        for each in (function, hpu.wrap_in_hpu_graph_func(function)):
            exec(setup, program)
            results.append([each(program["x"]) for _ in range(4)])
    assert_same(*results)


def test_a_new_grad_is_seen():
    model, x = hpu.wrap_in_hpu_graph(Lambda(lambda module, x: x * module.weight.grad)), normal(4, 4)
    with pytest.warns(UserWarning, match="reads a tensor's grad"):
        for model.weight.grad in (normal(4, 4), normal(4, 4)):
            assert_same(model(x), x * model.weight.grad)


@pytest.mark.parametrize("speak", [print, logging.getLogger("spoken").warning, lambda text: sys.stdout.write(text)])
def test_every_call_prints(capsys, caplog, speak):
    function = hpu.wrap_in_hpu_graph_func(lambda x: (speak("hello"), x + 1)[1])
    with pytest.warns(UserWarning, match="prints, logs or writes"):
        for _ in range(4):
            function(normal(3))
    assert (capsys.readouterr().out + caplog.text).count("hello") == 4


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.scales = 1.0, [1.0]

    def forward(self, x):
        return x * self.scale * self.scales[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("name", "value"), [("scale", 2.0), ("scales", [2.0])])
def test_a_graph_follows_a_scripted_modules_attributes(name, value):
    scripted = torch.jit.script(nn.Sequential(Scaling()))
    model, x = hpu.wrap_in_hpu_graph(nn.Sequential(scripted)), normal(3)
    assert_same([model(x), model(x)], [x, x])
    assert model.forward.counts["replayed"] == 1
    setattr(next(scripted.children()), name, value)
    assert_same(model(x), x * 2)


def test_the_default_device_is_part_of_a_calls_kind():
    function = hpu.wrap_in_hpu_graph_func(lambda: torch.ones(2))
    function()
    with torch.device("meta"), pytest.warns(UserWarning, match="without an HPU graph"):
        assert function().is_meta


def test_a_profiler_is_left_running():
    model, x = hpu.wrap_in_hpu_graph(nn.Linear(3, 3, device=DEVICE)), normal(3)
    with cProfile.Profile() as profile:
        model(x), sorted([])
    assert any("sorted" in str(entry.code) for entry in profile.getstats())
