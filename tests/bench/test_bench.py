"""The benchmark harness. Clocks are scripted, so that no test depends on a time."""

import dataclasses
import itertools
import json
import re
import types
from collections import Counter

import pytest
import torch

from helpers import recorded
from hpex_hidet._bench import case, clocks, machine, report, suites
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.result import Limit, Result, Timing
from hpex_hidet._cases.case import Benchmark, Sample, Stepper
from hpex_hidet._cases.peers import compiled
from hpex_hidet._ops.rms_norm import cases as rms_norm
from hpex_hidet._runtime import events

CPU = torch.device("cpu")
BACKWARD = rms_norm.sample((3, 19, 576), torch.float32)
FORWARD = dataclasses.replace(BACKWARD, gradients=())


def a_second_a_call(calls):
    for call in calls:
        call()
    return float(len(calls))


def run(sample, peers, **sizes):
    return case.run(Benchmark("Group", sample, lambda device: peers, **sizes), CPU, Rules(a_second_a_call, seconds=0))


def steady(seconds):
    return Timing(seconds, seconds, seconds, 3)


def test_contenders_take_turns_and_a_peer_far_behind_drops_out():
    costs, turns = {"ours": 9.0, "quick": 1.0, "close": 1.5, "slow": 50.0}, []

    def clock(calls):
        turns.append(calls[0])
        return costs[calls[0]]

    timings = race({name: [name] for name in costs}, Rules(clock, seconds=3600), peers=["quick", "close", "slow"])
    assert {name: timing.median for name, timing in timings.items()} == costs
    assert {name: timing.rounds for name, timing in timings.items()} == {**dict.fromkeys(costs, 200), "slow": 3}
    rounds = [turns[start : start + 3] for start in range(16, len(turns), 3)]
    assert all(sorted(names) == ["close", "ours", "quick"] for names in rounds)
    assert len({tuple(names) for names in rounds}) == 6


def test_short_calls_are_timed_in_whole_passes_over_their_copies():
    turns = []

    def clock(calls):
        turns.append(Counter(calls))
        return 2.0**-20 * len(calls)

    timing = race({"ours": ["a", "b", "c"]}, Rules(clock, seconds=0, most_calls=16))["ours"]
    assert timing == steady(2.0**-20)
    assert turns[-1] == {"a": 5, "b": 5, "c": 5}


def test_an_outlier_moves_neither_median_nor_spread():
    timing = Timing.of([9.0, 10.0, 10.0, 11.0, 500.0])
    assert (timing.median, timing.spread) == (10.0, 0.05)


def test_peers_that_raise_or_are_wrong_are_left_out_and_named():
    def one_wrong_element(x, gamma):
        return rms_norm.plain(x, gamma).index_put((torch.tensor(0),) * 3, torch.tensor(9.0))

    peers = {
        "right": rms_norm.plain,
        "raises": lambda x, gamma: 1 / 0,
        "one element": one_wrong_element,
        "NaN": lambda x, gamma: x * torch.nan,
        "dtype": lambda x, gamma: rms_norm.plain(x, gamma).half(),
    }
    result = run(FORWARD, peers)
    assert (list(result.peers), result.ratio) == (["right"], 1.0)
    assert list(result.left_out) == list(peers)[1:]
    assert "raises is left out of every case: ZeroDivisionError" in report.tables([result])


def test_our_wrong_result_is_never_timed():
    result = run(dataclasses.replace(FORWARD, function=lambda x, gamma: x), {"right": rms_norm.plain})
    assert (result.ours, result.ratio) == (None, None)
    assert "the result is off" in result.failure


def test_a_fallback_is_never_timed(monkeypatch):
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    sample = dataclasses.replace(FORWARD, function=lambda x, gamma: rms_norm.fused(x.double(), gamma.double()).float())
    assert "plain PyTorch" in run(sample, {}).failure


def test_a_backward_case_checks_gradients_and_times_backward_alone():
    with recorded(events.Launched) as launches:
        result = run(BACKWARD, {"right": rms_norm.plain, "wrong": lambda x, g: rms_norm.plain(x, g) + (x - x.detach())})
    assert Counter(launch.build.kernel.name for launch in launches) == {"rms_norm": 1, "rms_norm_backward": 5}
    assert (list(result.peers), list(result.left_out)) == (["right"], ["wrong"])


@pytest.mark.slow
def test_a_compiled_backward_can_be_repeated():
    assert list(run(BACKWARD, {"torch.compile": compiled(rms_norm.plain)}).peers) == ["torch.compile"]


def test_contenders_that_work_in_place_are_checked_after_one_step_and_then_timed():
    def halving(x, factor=0.5):
        x = x.clone()
        made.append(x)
        return Stepper(lambda: x.mul_(factor), [x])

    made, sample = [], Sample("halves", halving, halving, lambda make: [torch.ones(300)])
    result = run(sample, {"right": halving, "wrong": lambda x: halving(x, 0.6)}, in_place=True)
    assert (list(result.peers), list(result.left_out)) == (["right"], ["wrong"])
    assert [x[0].item() for x in made] == pytest.approx([0.5, 0.5**5, 0.5**5, 0.6])


def test_the_limit_is_a_copy_of_as_many_bytes_or_a_matmul():
    copy, matmul = run(FORWARD, {}, bytes_moved=8000), run(FORWARD, {}, flops=1536**3)
    assert (copy.limit, copy.share_of_limit) == (Limit("copy", "B", 8000.0, 8000), 1.0)
    assert (matmul.limit.name, matmul.share_of_limit) == ("fp32 matmul", 0.5)


def test_on_a_gpu_inputs_are_copied_past_l2_with_their_strides(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: types.SimpleNamespace(L2_cache_size=1000))
    x = torch.randn(10, 20).T
    copies = case._copies_of((x, None, 0.5), torch.device("cuda"))
    assert len({copy[0].data_ptr() for copy in copies}) == 4
    assert all(torch.equal(y, x) and y.stride() == x.stride() and rest == [None, 0.5] for y, *rest in copies)


def test_kernel_time_is_taken_again_if_the_gpu_caught_up_with_the_host(monkeypatch):
    steps, caught_up, milliseconds = [], iter([True, False]), itertools.count(2)
    event = types.SimpleNamespace(
        record=lambda: steps.append("record"),
        query=lambda: next(caught_up),
        synchronize=lambda: steps.append("wait"),
        elapsed_time=lambda end: next(milliseconds),
    )
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: steps.append("spin"))
    assert clocks.kernel_time([lambda: steps.append("call")] * 2) == 0.002
    assert steps == ["spin", "record", "call", "call", "record", "wait"] * 2


def test_a_model_whose_logits_are_wrong_is_a_failure(monkeypatch):
    from hpex_hidet._cases.whole_model import Contest

    def workloads():
        yield Contest("Model", "prompt", int, {"stock": int}, torch.float32)
        raise RuntimeError("the logits are off")

    monkeypatch.setattr(suites, "_MODEL_RULES", Rules(a_second_a_call, seconds=0))
    timed, failed = (job() for job in suites._model_jobs(workloads(), torch.device("cpu")))
    assert (timed.label, list(timed.peers), timed.ratio) == ("prompt", ["stock"], 1.0)
    assert failed.failure == "RuntimeError: the logits are off"


RESULTS = [
    Result("Norm", "won", steady(1e-5), {"a": steady(8e-5), "b": steady(9.996e-4)}, Limit("copy", "B", 2e10, 100000)),
    Result("Norm", "lost", Timing(1.9, 2.0, 2.1, 3), {"b": steady(1.0)}, Limit("copy", "B", 1e9, 10**9), {"a": "no"}),
]


def test_the_table_shows_wins_losses_and_their_geometric_mean():
    lines = report.tables(RESULTS).splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]
    assert rows == [
        ["Case", "Ours", "a", "b", "Ratio", "Share of limit"],
        ["won", "10.0 µs ±0%", "80.0 µs ±0%", "1.00 ms ±0%", "8.00x", "50% of copy at 20 GB/s"],
        ["lost", "2.00 s ±5%", "-", "1.00 s ±0%", "0.50x", "50% of copy at 1 GB/s"],
        ["**Geometric mean**", "", "", "", "2.00x", "50%"],
    ]
    assert (lines[0], lines[-1]) == ("### Norm", "- a is left out of lost: no")


def test_the_summary_counts_each_op_once_and_names_its_worst_case():
    lines = report.summary({"both": RESULTS, "one": RESULTS[:1]}).splitlines()
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[4:]] == [
        ["both", "2.00x", "0.50x, Norm: lost"],
        ["one", "8.00x", "8.00x, Norm: won"],
        ["**Geometric mean**", "4.00x", ""],
    ]


def test_the_json_has_its_format_machine_and_quantiles():
    document = json.loads(report.as_json(machine.describe(CPU), RESULTS))
    assert (document["format"], document["versions"]["torch"]) == (1, torch.__version__)
    assert "2 threads" in document["hardware"]["cpu"]
    lost = document["results"][1]
    assert (lost["ours"], lost["ratio"]) == ({"p25": 1.9, "median": 2.0, "p75": 2.1, "rounds": 3}, 0.5)


FAULTY_PEERS = [
    ("Optimizers that torch fuses", "FusedSGD.* bf16", "fused=True"),  # leaves most of a tensor unchanged on a CPU
    ("Embedding forward", ".* bf16", "FBGEMM"),  # has no such kernel for the CPU
    ("Embedding backward", ".* fp16", "F.embedding_bag, each table"),  # errs by 3% or more
    ("Embedding backward", ".* fp16", "F.embedding_bag, once"),
    ("LayerNorm backward", ".* bf16", "F.layer_norm"),  # errs by 5% on a CPU
]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*suites.ALL_CASES, "host"])
def test_every_real_case_is_right_and_keeps_all_its_peers(name):
    cases = suites.host_benchmarks() if name == "host" else suites.ALL_CASES[name].benchmarks(CPU)
    results = [case.run(benchmark, CPU, Rules(lambda calls: 1.0, seconds=0)) for benchmark in cases]
    for result in results:
        for group, label, peer in FAULTY_PEERS:
            if result.group == group and re.fullmatch(label, result.label):
                result.left_out.pop(peer, None)
    assert [
        (result.label, result.failure, result.left_out) for result in results if result.failure or result.left_out
    ] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*HPU graph")
def test_wrapped_modules_replay_and_are_timed_beside_unwrapped_ones():
    results = [job() for job in suites.jobs("wrapped", CPU)]
    assert [(result.failure, list(result.peers)) for result in results] == [(None, ["unwrapped"])] * 8


@pytest.mark.slow
def test_gaudi_mode_is_timed_on_the_same_training():
    from hpex_hidet._bench import gaudi_mode
    from hpex_hidet._runtime import card

    with gaudi_mode.trainer("MLP", "hpu") as ours, gaudi_mode.trainer("MLP", str(card.device())) as plain:
        assert ours() == pytest.approx(plain())
