"""An HPU graph of a step uses what its optimizer holds now, or raises."""

import copy

import pytest
import torch

from hpex_hidet import hpu
from hpex_hidet._cases.case import Inputs
from hpex_hidet.normalization import FusedClipNorm
from hpex_hidet.optimizers import FusedAdamW
from training import MAKERS, assert_identical, give_gradients, parameters, snapshot, train

CARD = hpu.current_stream().device


def captured(maker, dtype=torch.float32):
    params, graph = parameters(Inputs(CARD.type), dtype), hpu.HPUGraph()
    optimizer = maker(params)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.125, device=CARD)
    train(optimizer, params, [0])
    with hpu.graph(graph):
        optimizer.step()
    return optimizer, params, graph


@pytest.mark.parametrize("name", MAKERS)
def test_a_replay_uses_and_keeps_up_a_loaded_state(name):
    optimizer, params, graph = captured(MAKERS[name], torch.bfloat16)
    optimizer.load_state_dict(optimizer.state_dict())
    grads, (start, saved), results = [param.grad.clone() for param in params], snapshot(optimizer, params), []
    for _ in range(2):
        hpu.copy_to([params, [param.grad for param in params]], [start, grads])
        graph.replay()
        results.append(snapshot(optimizer, params))
        optimizer.param_groups[0]["lr"].fill_(9)
        optimizer.load_state_dict(saved)
    assert_identical(*results)


def _clear_state(optimizer):
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {}})


CHANGES = {
    "lr was captured as 0.125 and is now 0.001": lambda optimizer: optimizer.param_groups[0].update(lr=0.001),
    "change the tensor in place": lambda optimizer: optimizer.param_groups[0].update(lr=torch.tensor(0.5)),
    "betas was captured": lambda optimizer: optimizer.param_groups[0].update(betas=[0.5, 0.5]),
    "state has been replaced": _clear_state,
    "groups have changed": lambda optimizer: optimizer.add_param_group({"params": [torch.ones(1)]}),
    "parameters have changed": lambda optimizer: optimizer.param_groups[0]["params"].pop(),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_replay_raises_once_what_it_captured_is_replaced(message):
    optimizer, _, graph = captured(FusedAdamW)
    CHANGES[message](optimizer)
    with pytest.raises(RuntimeError, match=message):
        graph.replay()


@pytest.mark.filterwarnings("ignore:replays of this HPU graph")
def test_a_replay_raises_once_torchs_optimizer_has_loaded_a_state():
    optimizer, _, graph = captured(lambda params: torch.optim.SGD(params, momentum=0.9))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with pytest.raises(RuntimeError, match="capture again"):
        graph.replay()


def test_a_replay_takes_up_a_count_that_was_set():
    optimizer, _, graph = captured(FusedAdamW)
    optimizer.param_groups[0]["step"] = 100
    graph.replay()
    saved = optimizer.state_dict()
    assert saved["param_groups"][0]["step"] == saved["state"][0]["step"] == 101


def test_a_replay_clips_to_a_limit_that_was_assigned():
    params, graph = parameters(Inputs(CARD.type)), hpu.HPUGraph()
    give_gradients(params, 0)
    clipper = FusedClipNorm(params, 2.0)
    with hpu.graph(graph):
        clipper.clip_norm(params)
    clipper.max_norm_t = torch.tensor([0.5])
    graph.replay()
    assert clipper.clip_norm(params).item() == pytest.approx(0.5, rel=1e-5)


@pytest.mark.slow
def test_lars_replays_on_float16():
    optimizer, params, graph = captured(MAKERS["FusedLars"], torch.float16)
    eager, expected, _ = captured(MAKERS["FusedLars"], torch.float16)
    graph.replay()
    eager.step()
    assert_identical(snapshot(optimizer, params), snapshot(eager, expected))
