"""Stored results: when they apply, and what becomes of files that are not as we wrote them."""
# ruff: noqa: F811  (the fixtures are imported)

import dataclasses
import json
import os
import signal
import time
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import recorded, run_python
from hpex_hidet import functional, tuning
from hpex_hidet._cases.accuracy import deterministic_mode
from hpex_hidet._cli import main
from hpex_hidet._runtime import compiler, events, plans, results
from hpex_hidet.tuning import _store
from places import STORED
from tuning_helpers import jobs_of, own_results, store  # noqa: F401

pytestmark = [pytest.mark.usefixtures("own_results"), pytest.mark.filterwarnings("error::UserWarning")]
FIXTURE = STORED / "tuning_results_1.json"


def norm(rows=40, dtype=torch.float32):
    return functional.rms_norm(torch.ones(rows, 64, dtype=dtype), (64,))


def schedule_used(*arguments):
    """By the second call, which takes the shortcut."""
    with recorded(events.Launched) as launches:
        norm(*arguments), norm(*arguments)
    assert launches[0].build.schedule == launches[1].build.schedule
    return results.fields_of(launches[1].build.schedule)


@pytest.fixture
def job():
    return jobs_of(norm)[0]


@pytest.fixture
def file(job, own_results):
    """Holds the job's second schedule."""
    store(job, job.space[1])
    [file] = own_results.glob("*/*")
    return file


def test_a_result_serves_its_bucket_and_no_other(job, file):
    assert [schedule_used(rows) for rows in (32, 33, 64, 65)] == [job.space[n] for n in (0, 1, 1, 0)]
    assert schedule_used(40, torch.bfloat16) == job.space[0]


def test_a_result_serves_only_its_number_of_threads(job, file):
    assert schedule_used() == job.space[1]
    torch.set_num_threads((threads := torch.get_num_threads()) + 1)
    try:
        assert schedule_used() == job.space[0]
    finally:
        torch.set_num_threads(threads)


def test_a_result_lapses_when_the_kernel_changes(job, file, monkeypatch):
    monkeypatch.setattr(compiler, "sources_digest", lambda family, target: "edited")
    assert schedule_used() == job.space[0]


@pytest.mark.parametrize("modes", [(False, True, False), (True, False, True)])
def test_deterministic_mode_takes_the_default_whenever_it_is_switched(job, file, modes):
    for is_on in modes:
        with deterministic_mode(is_on):
            assert schedule_used() == job.space[0 if is_on else 1]


def test_an_override_beats_a_result(job, file):
    with plans.override(chooser=lambda kernel, space: space[0]):
        assert schedule_used() == job.space[0]
    assert schedule_used() == job.space[1]


def test_a_later_process_uses_the_result(job, file):
    code = f"""
        import torch
        from hpex_hidet import functional
        from hpex_hidet._runtime import events
        torch.set_num_threads({torch.get_num_threads()})
        with events.subscribe(lambda event: print(event.build.schedule._asdict())):
            functional.rms_norm(torch.ones(40, 64), (64,))
    """
    assert run_python(code).stdout.splitlines()[-1] == str(job.space[1])


@pytest.mark.parametrize(
    "spoil", [float, str, lambda ways: ways + 1000, lambda ways: f"{ways}); abort(", lambda _: [1]]
)
def test_only_a_member_of_the_space_is_taken_from_a_file(job, spoil):
    store(job, {**job.space[1], "ways": spoil(job.space[1]["ways"])})
    with pytest.warns(UserWarning, match="has no schedule") as caught:
        assert schedule_used(40) == schedule_used(41) == job.space[0]
    assert len(caught) == 1
    assert jobs_of(norm)[0].is_wanted("new")


DAMAGE = {
    "cut short": (lambda text: text[:100], "damaged: it is not JSON"),
    "empty": (lambda text: "", "damaged: it is not JSON"),
    "nested": (lambda text: "[" * 100_000, "damaged: it is not JSON"),
    "another kind": (lambda text: "[1]", "of another kind"),
    "a field lost": (lambda text: text.replace('"bucket"', '"pail"'), "damaged: 'bucket'"),
    "no time": (lambda text: text.replace('"seconds": 1.0', '"seconds": 0'), "damaged: 'seconds'"),
    "newer": (lambda text: text.replace('"version": 1', '"version": 2'), "newer format 2"),
    "another device": (lambda text: text.replace('"device": "', '"device": "Other '), "another device.*Other"),
}


@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_is_ignored_with_one_warning_and_never_touched(job, file, damage, cause):
    file.write_text(text := damage(file.read_text()))
    with pytest.warns(UserWarning, match=cause) as caught:
        assert schedule_used() == job.space[0]
        store(job, job.space[1], measured_at=2.0)
        assert schedule_used() == job.space[1]
    assert len(caught) == 1 and file.name in str(caught[0].message)
    assert file.read_text() == text


@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_is_not_imported(file, tmp_path, damage, cause):
    (offered := tmp_path / "offered.json").write_text(damage(file.read_text()))
    file.unlink()
    with pytest.warns(UserWarning, match=cause) as caught:
        assert tuning.import_results(offered) == 0
    assert len(caught) == 1 and _store.everything() == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_reads_like_a_clean_one(job, file, encoding):
    file.write_text(file.read_text().replace("1.0", "1"), encoding, newline="\r\n")
    file.rename(file.with_suffix(".JSON"))
    assert schedule_used() == job.space[1]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


def test_no_value_in_a_file_breaks_a_call(job, file):
    document = json.loads(file.read_text())

    @given(st.sampled_from(list(document["results"][0])), JSON)
    def check(name, value):
        file.write_text(json.dumps({**document, "results": [{**document["results"][0], name: value}]}))
        plans.forget()
        with warnings.catch_warnings(action="ignore"):
            assert schedule_used() in job.space[:2]

    check()


def test_the_first_format_still_reads():
    [result] = results.read(FIXTURE)
    assert result.key[:3] == ("NVIDIA H100 80GB HBM3 (sm_90)", 132, "rms_norm") and result.key.bucket == (512,)
    assert (result.schedule, result.default_seconds / result.seconds) == ({"threads": 32, "rows": 4, "held": True}, 2)


def test_an_export_is_imported_unless_a_later_result_is_there(job, file, tmp_path):
    assert tuning.export_results(exported := tmp_path / "results.json") == 1
    file.unlink()
    assert [tuning.import_results(str(exported)) for _ in range(2)] == [1, 0]
    assert schedule_used() == job.space[1]
    store(job, job.space[0], measured_at=2.0)
    assert tuning.import_results(exported) == 0 and schedule_used() == job.space[0]
    assert len(list(file.parent.iterdir())) == 1


def test_results_for_another_version_of_a_kernel_are_said_not_to_apply(job, file, tmp_path):
    (offered := tmp_path / "offered.json").write_text(file.read_text().replace(job.key.kernel_version, "0" * 16))
    file.unlink()
    with pytest.warns(UserWarning, match=f"another version of a kernel, and so do not apply: {job.key.kernel}"):
        assert tuning.import_results(offered) == 0
    assert _store.everything() == []


def test_a_new_result_replaces_one_from_a_clock_that_ran_ahead(job):
    store(job, job.space[1], measured_at=time.time() + 1e6)
    store(job, job.space[0], _store.stamp_for(job.key))
    assert schedule_used() == job.space[0]


def test_an_export_goes_through_a_link_or_a_pipe(file, tmp_path):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "target")
    tuning.export_results(link)
    reading, writing = os.pipe()
    with os.fdopen(reading) as pipe, os.fdopen(writing, "w"):
        tuning.export_results(f"/proc/self/fd/{writing}")
        assert link.is_symlink() and os.read(pipe.fileno(), 10_000) == target.read_bytes()


def test_import_and_export_refuse_what_is_no_file(tmp_path):
    for function in (tuning.import_results, tuning.export_results):
        with pytest.raises(TypeError, match="file must be a path, got int"):
            function(1)
        with pytest.raises(FileNotFoundError, match=r"absent/results\.json"):
            function(tmp_path / "absent" / "results.json")
        with pytest.raises(IsADirectoryError):
            function(tmp_path / "cache")
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_clearing_the_cache_keeps_results(job, file, own_results):
    own_results.with_name("kernels").unlink()  # the link to the kernels that other tests use
    assert main(["cache", "clear"]) == 0
    assert len(_store.everything()) == 1


def forked(work):
    with warnings.catch_warnings(action="ignore"):  # of torch's threads, which the child does not use
        if child := os.fork():
            return child
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def numbered(number, measured_at):
    [result] = results.read(FIXTURE)
    return dataclasses.replace(result, key=result.key._replace(bucket=(number,)), measured_at=measured_at)


def test_four_writers_at_once_lose_nothing():
    def write(writer):
        for turn in range(1, 31):
            _store.save(numbered(100 * writer + turn, turn))
            _store.save(numbered(0, turn))  # one key, and the same times, for all

    writers = [forked(lambda writer=writer: write(writer)) for writer in range(4)]
    assert [os.waitpid(writer, 0)[1] for writer in writers] == [0] * 4
    stored = _store.everything()
    assert len(stored) == 4 * 30 + 1 and stored[0].measured_at == 30


def test_a_writer_that_is_killed_at_any_point_leaves_its_result_readable():
    def write_for_ever():
        while True:
            _store.save(numbered(0, time.time()))

    _store.save(numbered(0, 1.0))
    for step in range(20):
        writer = forked(write_for_ever)
        time.sleep(0.01 + step / 3000)
        os.kill(writer, signal.SIGKILL)
        os.waitpid(writer, 0)
        [result] = _store.everything()  # a damaged file would warn
    assert result.measured_at > 1.0
