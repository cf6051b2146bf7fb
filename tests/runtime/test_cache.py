"""A damaged, read-only or shared cache never crashes or gives a wrong result."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from _hpex_kernels.kernel import Target
from _hpex_kernels.softmax.schedule import FORWARD, Problem
from helpers import recorded, run_python
from hpex_hidet._runtime import cache, compiler, events, settings
from hpex_hidet._runtime.program import CompileError

TARGET = Target("cpu", "avx2")


def build(dtype="float32", target=TARGET):
    problem = Problem(dtype, dtype, 64, True)
    return events.Build(FORWARD, problem, FORWARD.space(problem, target)[0], target)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "a cache; with $odd 'names' é"
    monkeypatch.setenv("HPEX_HIDET_CACHE", str(folder))
    return folder


def test_a_second_request_is_a_hit(folder):
    with recorded(events.Compiled) as compiles:
        assert compiler.compiled(build()) == compiler.compiled(build())
    assert len(compiles) == len(list(folder.rglob("*.*"))) == 1


def test_the_key_covers_the_target_and_the_compiler(monkeypatch):
    def key(target=TARGET, description=""):
        return compiler.cache_key("softmax", "softmax", target, description).rpartition("-")[2]

    keys = [key(), key(description="other"), key(Target("cpu", "avx512")), key(Target("cuda", "sm_80"))]
    keys.append(key(Target("cuda", "sm_90")))
    monkeypatch.setenv("CXX", "g++ -g")
    assert len({*keys, key()}) == 6


def test_damage_is_never_read_as_another_program(folder):
    program = compiler.compiled(build())
    (entry,) = cache.entries()
    intact, generator = entry.read_bytes(), random.Random(0)
    for _ in range(200):
        at = generator.randrange(len(intact))
        for damaged in (intact[:at], intact[:at] + bytes([intact[at] ^ 0x10]) + intact[at + 1 :]):
            entry.write_bytes(damaged)
            assert cache.read(entry.stem) in (None, program)


@pytest.mark.parametrize("damage", ["truncated", "another kernel's"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    source = compiler.compiled(build()).source
    (entry,) = cache.entries()
    if damage == "truncated":
        entry.write_bytes(entry.read_bytes()[:1000])
    else:
        compiler.compiled(build("float16"))
        shutil.copy(next(other for other in cache.entries() if other != entry), entry)
    assert compiler.compiled(build()).source == source == cache.read(entry.stem).source


def test_a_cache_that_cannot_be_written_only_warns(folder):
    folder.write_text("a file in the way, which stops root too")
    with pytest.warns(UserWarning, match="cannot write to its cache.*HPEX_HIDET_CACHE") as warnings:
        assert all(compiler.compiled(build()).binary for _ in range(2))
    assert len(warnings) == 1


def test_a_hit_writes_nothing(folder):
    compiler.compiled(build())
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    compiler.compiled(build())
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


@pytest.mark.parametrize("ranks", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_processes_may_race_on_a_cold_cache_and_on_a_truncated_one(folder, ranks):
    code = """
        import torch
        from hpex_hidet.functional import softmax
        x = torch.randn(3, 200)
        assert torch.allclose(softmax(x, -1), x.softmax(-1))
    """
    for _ in ("cold", "truncated"):
        with ThreadPoolExecutor(ranks) as pool:
            list(pool.map(run_python, [code] * ranks))
        (entry,) = cache.folder().iterdir()
        assert cache.read(entry.stem)
        entry.write_bytes(entry.read_bytes()[:1000])


@pytest.mark.parametrize("command", ["/no/such/compiler", "false"])
def test_a_missing_or_broken_compiler_says_what_to_install(folder, monkeypatch, command):
    monkeypatch.setenv("CXX", command)
    with pytest.raises(CompileError, match=rf"{command}.*apt install g\+\+"):
        compiler.compiled(build())


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("HPEX_HIDET_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert settings.cache_folder() == tmp_path / "hpex_hidet"
