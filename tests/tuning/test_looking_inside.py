"""`force`, `inspect`, `benchmark` and `draw`."""

import time
from importlib import metadata
from xml.etree import ElementTree

import matplotlib
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpex_hidet import functional, script, tuning
from hpex_hidet.tuning import _machine_code

matplotlib.use("agg")
X = torch.linspace(-2, 2, 4 * 64).view(4, 64)


def normalize(x=X):
    return functional.rms_norm(x, (64,))


def test_inspect_describes_forward_and_backward(backend, make):
    x = make.normal(4, 64).requires_grad_()
    forward, backward = found = tuning.inspect(lambda: (normalize(x) + normalize(x)).sum().backward())
    assert [(info.name, info.launches) for info in found] == [("rms_norm", 2), ("rms_norm_backward", 2)]
    assert forward.target.startswith(backend) and forward.schedule == forward.space[0]
    assert "rms_norm_backward" in backward.source and "rms_norm_backward" not in forward.source
    assert (forward.registers is not None) == (backend == "cuda")
    assert "rms_norm_backward" in repr(found) and "<table>" in found._repr_html_()
    assert len(tuning.inspect(torch.relu, X)) == 0


def test_inspect_gives_a_gpus_resources_without_one():
    q = torch.zeros(1, 2, 128, 64, dtype=torch.bfloat16)
    (info,) = found = tuning.inspect(functional.scaled_dot_product_attention, q, q, q, is_causal=True, arch="sm_80")
    assert info.target == "cuda sm_80" and "mma.sync" in info.source
    assert 32 < info.registers <= 255 and info.spilled_bytes == 0 and info.threads % 32 == 0
    assert info.shared_bytes >= 2 * 64 * 64 and "Registers" in repr(found)
    assert tuning.inspect(normalize)[0].target.startswith("cpu")


def test_inspect_counts_the_products_of_attentions_main_loop():
    q = torch.zeros(1, 2, 128, 64, dtype=torch.bfloat16)
    (info,) = found = tuning.inspect(functional.scaled_dot_product_attention, q, q, q, is_causal=True, arch="sm_80")
    (stage,) = info.stages
    loop, warps = stage.main_loop, stage.threads // 32
    multiplications = 2 * info.schedule.rows * info.schedule.keys * 64  # of the scores, and of the weighted values
    assert loop.is_loop and loop.products == loop.opcodes["HMMA"] == multiplications // (warps * 16 * 8 * 16)
    assert loop.products < loop.instructions == sum(loop.opcodes.values()) < stage.sass.count(";")
    assert list(loop.opcodes.values()) == sorted(loop.opcodes.values(), reverse=True)
    assert 1 <= stage.resident_blocks <= 65536 // (stage.registers * stage.threads)
    assert all(f"{loop.products} HMMA" in text for text in (repr(found), found._repr_html_()))


def test_a_stage_with_no_loop_is_counted_whole():
    x = torch.zeros(4, 4096, dtype=torch.float16)
    ((stage,),) = (info.stages for info in tuning.inspect(functional.softmax, x, -1, arch="sm_90"))
    counts, columns = stage.main_loop, 4096 // stage.threads
    assert not counts.is_loop and counts.products == 0
    assert counts.opcodes["LDG"] == counts.opcodes["STG"] == columns // 8 and counts.opcodes["MUFU"] >= columns


NESTED_LOOPS = """
    .L_x_0: LDG.E R0, [R2]
    .L_x_1: HMMA.16816.F32 R4, R0, R1, R4
    @!P0 BRA `(.L_x_4)
    .L_x_2: BRA.U !UP0, `(.L_x_3)
    FSEL R4, R4, -INF, P1
    .L_x_3: IMAD.MOV.U32 R1, RZ, RZ, R0
    @P2 BRA `(.L_x_1)
    HMMA.16816.F32 R4, R0, R1, R4
    @P3 BRA `(.L_x_0)
    EXIT
    .L_x_4: SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R3
    @!P0 BRA `(.L_x_4)
    BRA `(.L_x_2)
"""


def test_the_count_takes_the_inner_loop_and_skips_its_edge_and_its_second_wait():
    lines = (line.strip().rpartition(": ") for line in NESTED_LOOPS.strip().splitlines())
    text = "".join(f"{label}{colon}\n  /*0000*/ {instruction} ;\n" for label, colon, instruction in lines)
    counts = _machine_code.count(_machine_code.parse(text))
    assert counts == _machine_code.InstructionCounts(True, 5, 1, {"BRA": 3, "HMMA": 1, "MOV": 1})


@pytest.mark.parametrize("tool", [None, "echo unknown ELF version >&2; exit 1"], ids=["missing", "too old"])
def test_without_nvdisasm_inspect_says_how_to_get_it(tool, monkeypatch, tmp_path):
    found = tuning.inspect(functional.softmax, torch.zeros(4, 4096, dtype=torch.float16), -1, arch="sm_90")
    if tool:
        (tmp_path / "nvdisasm").write_text(f"#!/bin/sh\n{tool}\n")
        (tmp_path / "nvdisasm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    _machine_code.disassemble.cache_clear()
    assert "Resident blocks" in repr(found) and "pip install --upgrade nvidia-cuda-nvdisasm" in repr(found)
    with pytest.raises(RuntimeError, match="unknown ELF version" if tool else "needs nvdisasm"):
        _ = found[0].stages[0].main_loop


def test_force_takes_a_schedule_its_fields_or_the_emulator():
    (default,) = tuning.inspect(normalize)
    other = default.space[1]
    for forcing in (tuning.force(other), tuning.force(other._asdict()), tuning.force(**other._asdict())):
        with forcing:
            assert tuning.inspect(normalize)[0].schedule == other
            torch.testing.assert_close(normalize(), torch.nn.functional.rms_norm(X, (64,)))
            with tuning.force():
                assert tuning.inspect(normalize)[0].schedule == default.schedule
    with tuning.force(emulator=True):
        assert tuning.inspect(normalize)[0].target == "emulator sm_90"
    assert tuning.inspect(normalize)[0] == default


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"ways": 77}, ValueError, "one of rms_norm's, which are: ways=.*got {'ways': 77}"),
        ({"waze": 2}, ValueError, "no kernel in the block has the schedule fields waze: rms_norm has ways="),
        ({"emulator": "h100"}, ValueError, "emulator must be one of sm_80.*got 'h100'"),
        ({"schedule": 3}, TypeError, "schedule must be a dict or .* got int"),
    ],
)
def test_force_refuses(arguments, error, message):
    with pytest.raises(error, match=message), tuning.force(**arguments):
        normalize()
    assert normalize().isfinite().all()


def waits(seconds):
    time.sleep(seconds)
    return X


def test_a_benchmark_has_a_table_and_a_plot():
    contenders = {"<b>$slow_$": lambda seconds: waits(seconds), "_quick": lambda seconds: X + 1e-6}
    for cases, drawn in [((0.001,), "patches"), ({1: (0.001,), 2: (0.002,)}, "lines")]:
        result = tuning.benchmark(contenders, cases, seconds=0)
        assert all(list(row) == list(contenders) and row["<b>$slow_$"] >= 0.001 for row in result.seconds.values())
        assert "1.00x" in repr(result) and "&lt;b&gt;$slow_$" in result._repr_html_()
        axes = result.plot()
        axes.figure.canvas.draw()
        assert len(getattr(axes, drawn)) == len(axes.get_legend().get_texts()) == 2


@pytest.mark.parametrize("wrong", [X + 0.1, X[0], X * torch.nan, None, (X, X)], ids=type)
def test_a_benchmark_refuses_a_different_result(wrong):
    contenders = {"right": lambda: X, "wrong": lambda: wrong}
    with pytest.raises(ArithmeticError, match="'wrong' and 'right' give different results"):
        tuning.benchmark(contenders)
    assert list(tuning.benchmark(contenders, check=False, seconds=0).seconds[""]) == ["right", "wrong"]


def test_a_benchmark_refuses_bad_arguments_and_the_emulator():
    with pytest.raises(TypeError, match="contenders must be a dict"):
        tuning.benchmark(normalize, (X,))
    with pytest.raises(TypeError, match=r"cases must be a tuple .* got Tensor"):
        tuning.benchmark({"ours": normalize}, X)
    with pytest.raises(ValueError, match=r"seconds must be .* got nan"):
        tuning.benchmark({"ours": normalize}, seconds=torch.nan)
    with pytest.raises(RuntimeError, match="cannot time the emulator"), tuning.force(emulator=True):
        tuning.benchmark({"ours": normalize})


def test_a_drawing_shows_each_tasks_worker_and_turn():
    assert repr(script.draw(script.repeat(2, 1) * script.spatial(2, 2))) == "0 1\n2 3\n0 1\n2 3"
    assert script.draw(script.spatial(2) * script.repeat(2)).grid == [[(0, 0), (0, 1), (1, 0), (1, 1)]]
    for bad, error in [(script.spatial(2, 2, 2), ValueError), (script.spatial(99, 99), ValueError), (3, TypeError)]:
        with pytest.raises(error, match="mapping must"):
            script.draw(bad)


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3))
def test_a_drawing_has_every_turn_of_every_worker_once(factors):
    mapping = script.repeat(1, 1)
    for is_spatial, *shape in factors:
        mapping = mapping * (script.spatial if is_spatial else script.repeat)(*shape)
    drawing, workers = script.draw(mapping), int(mapping.num_workers)
    cells = sorted(cell for row in drawing.grid for cell in row)
    assert cells == [(worker, turn) for worker in range(workers) for turn in range(len(cells) // workers)]
    assert len(ElementTree.fromstring(drawing._repr_svg_())) == len(cells)
