import json
import warnings
from datetime import datetime

import pytest
import torch
from hypothesis import strategies as st

from helpers import property_test, run_python
from hpex_hidet import functional
from hpex_hidet._runtime import card, events
from hpex_hidet.hpu import metrics
from hpex_hidet.hpu.metrics import _automatic

NAMES = ["graph_compilation", "cpu_fallback", "memory_defragmentation"]


def normalize(width, dtype=torch.float32):
    x = torch.ones(2, width, dtype=dtype, device=card.device())
    return functional.rms_norm(x, x.shape[-1:], x[0])


@pytest.fixture
def fall_back(monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hpex_hidet runs")
        yield lambda: normalize(8, torch.float64)


def test_compilations_and_cache_hits_are_real(monkeypatch, tmp_path):
    monkeypatch.setenv("HPEX_HIDET_CACHE", str(tmp_path))
    monkeypatch.setattr(events, "listeners", [])
    assert metrics.metric_global("recipe_cache") is None and not events.listeners
    monkeypatch.setenv("PT_HPU_ENABLE_CACHE_METRICS", "Yes")
    monkeypatch.setenv("PT_HPU_METRICS_GC_DETAILS", "on")

    with (
        metrics.metric_localcontext("graph_compilation") as builds,
        metrics.metric_localcontext("recipe_cache") as cache,
    ):
        for _ in range(3):
            normalize(1237)
    normalize(1237)

    [(recipe, time)] = dict(builds.stats())["recipe"]
    assert recipe.startswith("rms_norm") and time > 1000
    assert builds.stats()[:3] == [("TotalNumber", 1), ("TotalTime", time), ("AvgTime", time)]
    assert cache.stats() == [("TotalHit", 2), ("RecipeHit", {recipe: 2}), ("TotalMiss", 1), ("RecipeMiss", {recipe: 1})]


@property_test(actions=st.lists(st.sampled_from(["fall back", "fall back", "start", "stop", "reset"]), max_size=12))
def test_a_metric_counts_while_it_runs(fall_back, actions):
    everything = metrics.metric_global("cpu_fallback")
    before, expected, running = everything.stats()[0][1], 0, True
    with metrics.metric_localcontext("cpu_fallback") as metric:
        for action in actions:
            fall_back() if action == "fall back" else getattr(metric, action)()
            running = {"start": True, "stop": False}.get(action, running)
            expected = 0 if action == "reset" else expected + (running and action == "fall back")
    fall_back()
    assert metric.stats() == [("TotalNumber", expected), ("FallbackOps", {"rms_norm": expected} if expected else {})]
    assert everything.stats()[0][1] == before + actions.count("fall back") + 1


def test_an_unknown_metric():
    assert metrics.metric_global("speed") is None
    with pytest.raises(metrics.MetricNotFound, match="got 'speed'"), metrics.metric_localcontext("speed"):
        pass


def test_a_dump_keeps_older_files_and_names_the_rank(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = [metrics.metrics_dump("m.json").name for _ in range(3)]
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
    assert names == ["m.json", "m.json.1", "m.json.2"]
    assert metrics.metrics_dump("new/folder/m.json") == tmp_path / "new/folder/m-rank3.json"

    entries = json.loads((tmp_path / "m.json").read_text())
    assert [entry["metric_name"] for entry in entries] == NAMES
    for entry in entries:
        assert entry["triggered_by"] == "user" and datetime.fromisoformat(entry["generated_on"])
        assert entry["statistics"] == dict(metrics.metric_global(entry["metric_name"]).stats())


def test_a_text_dump(tmp_path):
    *blocks, end = (
        metrics.metrics_dump(tmp_path / "m.txt", metrics.saver.MetricDumpFormat.text).read_text().split("\n\n")
    )
    assert not end
    for name, block in zip(NAMES, blocks, strict=True):
        title, trigger, when, *rest = block.split("\n")
        assert (title, trigger) == (f"Metric name: {name}", "Triggered by: user") and when.startswith("Generated on: ")
        assert rest == ["Statistics:", *(f"\t{key}: {value}" for key, value in metrics.metric_global(name).stats())]


def test_a_bad_dump_writes_nothing(tmp_path):
    (tmp_path / "file").touch()
    for arguments, error, message in [
        ((tmp_path / "m", "xml"), ValueError, "format must be one of json, text, got 'xml'"),
        ((tmp_path,), IsADirectoryError, "it is a folder"),
        ((tmp_path / "file" / "m.json",), NotADirectoryError, "file is not a folder"),
        ((tmp_path / ("m" * 300),), OSError, "too long"),
        ((None,), TypeError, "file_name must be a path"),
    ]:
        with pytest.raises(error, match=message):
            metrics.metrics_dump(*arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PT_HPU_METRICS_FILE_FORMAT", "xml", "PT_HPU_METRICS_FILE_FORMAT must be one of json, text, got 'xml'"),
        ("HABANA_PT_METRICS_DUMP_TRIGGERS", "mark_step,often", "HABANA_PT_METRICS_DUMP_TRIGGERS must be.*got 'often'"),
        ("PT_HPU_METRICS_FILE", f"{__file__}/m.json", "cannot write metrics to"),
    ],
)
def test_a_bad_variable_is_refused_at_the_start(monkeypatch, tmp_path, variable, value, message):
    monkeypatch.setenv("HABANA_PT_METRICS_FILE", str(tmp_path / "m.json"))
    monkeypatch.setenv(variable, value)
    with pytest.raises((ValueError, OSError), match=message):
        _automatic.start()


def test_automatic_dumps_count_from_the_start_of_the_process(tmp_path):
    run_python(
        """
        import json, os, torch
        from hpex_hidet import functional

        x = torch.ones(2, 8, dtype=torch.float64)
        functional.rms_norm(x, x.shape[-1:], x[0])
        from hpex_hidet import core
        core.mark_step()
        assert len(json.load(open(os.environ["PT_HPU_METRICS_FILE"]))) == 3
        functional.rms_norm(x, x.shape[-1:], x[0])
        if os.fork() == 0:
            core.mark_step()
            os._exit(0)
        os.wait()
        """,
        HPEX_HIDET_STRICT=0,
        PT_HPU_METRICS_FILE=tmp_path / "m.json",
        PT_HPU_METRICS_DUMP_TRIGGERS="process_exit, mark_step,metric_change",
    )
    entries = json.loads((tmp_path / "m.json").read_text())
    fallbacks = [entry for entry in entries if entry["metric_name"] == "cpu_fallback"]
    counts = [(entry["triggered_by"], entry["statistics"]["TotalNumber"]) for entry in fallbacks]
    assert counts == [("mark_step", 1), ("metric_change", 2), ("process_exit", 2)] and len(entries) == 7
    assert len(json.loads((tmp_path / "m.json.1").read_text())) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("use", "files"), [("pass", []), ("hpu.synchronize()", ["m.txt"])])
def test_nothing_is_dumped_at_exit_unless_the_card_was_used(tmp_path, use, files):
    variables = {"HABANA_PT_METRICS_FILE": tmp_path / "m.txt", "HABANA_PT_METRICS_FILE_FORMAT": "text"}
    run_python(f"from hpex_hidet import hpu; {use}", **variables)
    assert [path.name for path in tmp_path.iterdir()] == files
    assert all("Triggered by: process_exit" in path.read_text() for path in tmp_path.iterdir())
