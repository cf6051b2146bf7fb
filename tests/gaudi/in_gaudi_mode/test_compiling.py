"""Compiled, replayed and exported programs keep host and card apart, as eager code does."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import hpex_hidet
from helpers import recorded
from hpex_hidet._runtime import events
from sides import are_apart, on_card


def moving(host, card, cache):
    sent, fetched = host.to("hpu"), (card + 1).cpu()
    sent.mul_(2)
    cache.to(card.device).to("hpu").add_(1)
    return sent, fetched * 2, card.cpu(), torch.ones(4, device="hpu"), host + 1


@pytest.mark.parametrize("way", ["eager", "aot_eager", "graph", pytest.param("hpu_backend", marks=pytest.mark.slow)])
def test_compiled_and_replayed_code_makes_the_same_transfers(way):
    torch.compiler.reset()
    run = (
        torch.hpu.wrap_in_hpu_graph_func(moving)
        if way == "graph"
        else torch.compile(moving, backend=way, fullgraph=True)
    )
    for first in ("cpu", "cpu", "hpu", "cpu"):
        host, card, cache = torch.ones(4, device=first), on_card(), on_card()
        results = run(host, card, cache)
        assert [result.device.type for result in results] == ["hpu", "cpu", "cpu", "hpu", first]
        assert [result[0].item() for result in (*results[:2], cache, host)] == [2, 4, 2, 1 + (first == "hpu")]
        assert are_apart(card, results[2])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("hpu_backend", marks=pytest.mark.slow)])
def test_compiled_gradients_and_typed_casts_cross_as_in_eager_code(backend):
    def crossing(host, card):
        return host.to("hpu").sin(), card.type(torch.FloatTensor).cos()

    compiled = torch.compile(crossing, backend=backend, fullgraph=True)
    host, card = torch.ones(4, requires_grad=True), on_card(requires_grad=True)
    for _ in range(2):
        sent, fetched = compiled(host, card)
        (sent.cpu() + fetched).sum().backward()
    assert [x.device.type for x in (sent, fetched, host.grad, card.grad)] == ["hpu", "cpu", "cpu", "hpu"]
    torch.testing.assert_close(host.grad, 2 * host.cos())


def test_a_replay_keeps_the_sides_of_our_ops_results_and_of_what_it_writes():
    def function(host, card):
        filled = torch.empty(4, 8).copy_(card)
        normed = [hpex_hidet.functional.rms_norm(each + each, (8,)) for each in (card, host, card)]
        return filled, filled + filled, *(each + each for each in normed)

    run = torch.hpu.wrap_in_hpu_graph_func(function)
    for _ in range(3):
        results = run(torch.ones(4, 8), on_card(4, 8))
        assert [result.device.type for result in results] == ["cpu", "cpu", "hpu", "cpu", "hpu"]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_makes_the_same_copies(strict):
    class Moving(nn.Linear):
        def forward(self, host, card, cache):
            made = torch.ones(4, device=card.device), host + 1, self.weight.T * 2, card.cpu()
            assert [x.device.type for x in made] == ["hpu", "cpu", "hpu", "cpu"]
            return moving(host, card, cache)

    program = torch.export.export(Moving(4, 4).to("hpu"), (torch.ones(4), on_card(), on_card()), strict=strict)
    host, card, cache = torch.ones(4), on_card(), on_card()
    results = program.module()(host, card, cache)
    assert [result[0].item() for result in (*results[:2], cache, host)] == [2, 4, 2, 1] and are_apart(card, results[2])


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_the_same_copies(mode):
    graph = make_fx(moving, tracing_mode=mode)(torch.ones(4), on_card(), on_card())
    host, card, cache = torch.ones(4), on_card(), on_card()
    results = graph(host, card, cache)
    assert [result[0].item() for result in (*results[:2], cache, host)] == [2, 4, 2, 1] and are_apart(card, results[2])


class Crossing(nn.Module):
    def forward(self, host, card):
        moved = card.cpu(), host.to("hpu") @ card, card.to("cpu", torch.float64), host.type_as(card), card.to(host)
        made = torch.rand(4, device="hpu"), torch.zeros_like(card, device="cpu"), torch.tensor([1, 2], device="hpu")
        beside = card.new_zeros(2), card.new_tensor([1.0]), torch.empty_like(card).fill_(2), host.new_ones(2)
        return *moved, *made, *beside, torch.arange(4, device=card.device) + card, card.cpu() + host, card.half()


def assert_crosses_as_eager_code(run):
    outcomes = []
    for function in (Crossing(), run):
        torch.manual_seed(0)
        outcomes.append(function(torch.ones(4), on_card()))
    expected, results = outcomes
    assert [(x.device.type, x.tolist()) for x in results] == [(x.device.type, x.tolist()) for x in expected]
    assert are_apart(results[0], results[0].to("hpu"))


@pytest.mark.parametrize("strict", [False, True])
def test_the_results_of_an_exported_program_are_on_their_sides(strict, tmp_path):
    inputs = torch.ones(4), on_card()
    program = torch.export.export(Crossing(), inputs, strict=strict)
    torch.export.save(program, tmp_path / "a.pt2")
    loaded = torch.export.load(tmp_path / "a.pt2")
    again = torch.export.export(program.module(), inputs, strict=strict)
    for each in (program, loaded, again, decomposed := loaded.run_decompositions()):
        assert_crosses_as_eager_code(each.module())
        host, card = torch.ones(4, requires_grad=True), on_card(requires_grad=True)
        fetched, product, *_ = each.module()(host, card)
        assert torch.autograd.grad(fetched.sum(), card)[0].is_hpu and torch.autograd.grad(product, host)[0].is_cpu
    assert_crosses_as_eager_code(torch.compile(decomposed.module(), backend="aot_eager"))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_the_results_of_make_fx_are_on_their_sides(mode):
    assert_crosses_as_eager_code(make_fx(Crossing(), tracing_mode=mode)(torch.ones(4), on_card()))
    gradient = make_fx(lambda x: torch.autograd.grad((x.cpu() * 2).sum(), x)[0], tracing_mode=mode)
    assert gradient(card := on_card(requires_grad=True))(card).is_hpu


@pytest.mark.parametrize("way", ["script", "trace", "export"])
def test_the_weights_of_a_saved_program_return_to_their_sides(way, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4).to("hpu"), nn.BatchNorm1d(4).to("hpu"), nn.PReLU()).eval()
    files = {"mine": ""}
    if way == "export":
        torch.export.save(torch.export.export(model, (on_card(2, 4),)), tmp_path / "a.pt2", extra_files={"mine": "x"})
        loaded = torch.export.load(tmp_path / "a.pt2", extra_files=files).module()
    else:
        script = torch.jit.script(model) if way == "script" else torch.jit.trace(model, on_card(2, 4))
        torch.jit.save(script, file := io.BytesIO(), {"mine": "x"})
        loaded = torch.jit.load(io.BytesIO(file.getvalue()), _extra_files=files)
        script.save(tmp_path / "a")
        assert next(torch.jit.load(tmp_path / "a").parameters()).is_hpu
        assert next(torch.jit.load(tmp_path / "a", "cpu").parameters()).is_cpu
    assert files in ({"mine": "x"}, {"mine": b"x"})
    assert {name for name, x in loaded.state_dict().items() if not x.is_hpu} == {"2.weight"}
    weight = next(loaded.parameters())
    assert are_apart(weight, weight.cpu())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("hpu_backend", marks=pytest.mark.slow)])
def test_each_side_has_its_own_autocast_when_compiled(backend):
    def products(*tensors):
        return [product for x in tensors for product in (x @ x, x.mm(x), F.linear(x, x))]

    compiled, tensors = torch.compile(products, backend=backend, fullgraph=True), (torch.rand(2, 2), on_card(2, 2))
    for device in ("hpu", "cpu"):
        with torch.autocast(device):
            torch.testing.assert_close(compiled(*tensors), products(*tensors))


def test_a_compiled_model_and_its_gradients_stay_on_the_card():
    def block(x):
        return F.dropout(x.sin(), 0.5) if x.device.type == "hpu" else None

    x, draws = on_card(64, requires_grad=True), []
    compiled = torch.compile(
        lambda x: checkpoint(block, x * 2, use_reentrant=False), backend="hpu_backend", fullgraph=True
    )
    for _ in range(2):
        torch.hpu.manual_seed(1)
        draws.append(y := compiled(x))
    y.sum().backward()
    assert y.is_hpu and x.grad.is_hpu and torch.equal(*draws) and torch.equal(y == 0, x.grad == 0)


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("error:.*without replaying")
def test_hpu_backend_puts_our_kernels_in_a_model(mode):
    model = nn.Sequential(nn.LayerNorm(64), nn.Dropout(0.0), nn.Tanh()).to("hpu")
    compiled = torch.compile(model, backend="hpu_backend", mode=mode, fullgraph=True)
    for _ in range(4):
        x = torch.randn(5, 64, device="hpu")
        results = [(y := run(x), *torch.autograd.grad(y.sum(), [*model.parameters()])) for run in (compiled, model)]
        torch.testing.assert_close(*results)
        assert all(result.is_hpu for result in results[0])
    with recorded(events.Launched) as launches:
        compiled(x).sum().backward()
    assert [launch.build.kernel.name for launch in launches] == ["rms_norm", "rms_norm_backward"]
