"""The manual's samples run, its commands parse, and the pages, files and variables that it names exist."""

import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from hpex_hidet import _cli
from hpex_hidet._runtime import cache
from places import ROOT

README, INDEX = ROOT / "README.md", ROOT / "docs" / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
EXCERPT = re.compile(r"# \S+\.py$", re.MULTILINE)  # the first line of a block that shows a file, and cannot run alone

SLOW_PAGES = {"attention", "compile", "fp8", "transformer-engine"}  # for their compiles
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
# What a sample does that would reach the other tests, and the arguments of the Python that runs it apart.
APART = {"autotune": [], "repeatable": [], "from_pretrained": [], "init_process_group": TORCHRUN}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: "index" if page == INDEX else page.stem)


class Sample(NamedTuple):
    code: str
    launcher: list[str] | None


def blocks(page, *languages):
    return [code for language, code in FENCED.findall(page.read_text()) if language in languages]


def prose(page):
    return FENCED.sub("", page.read_text())


def samples():
    for page in PAGES:
        for number, code in enumerate(blocks(page, "python"), 1):
            if EXCERPT.match(code):
                continue
            launcher = next((arguments for word, arguments in APART.items() if word in code), None)
            marks = [pytest.mark.slow] if launcher is not None or page.stem in SLOW_PAGES else []
            if code.startswith("# Needs a GPU"):
                marks.append(pytest.mark.skipif(not torch.cuda.is_available(), reason="the sample needs a GPU"))
            yield pytest.param(Sample(code, launcher), id=f"{page.stem}-{number}", marks=marks)


@pytest.mark.parametrize("sample", list(samples()))
def test_the_sample_runs(sample, tmp_path):
    (file := tmp_path / "sample.py").write_text(sample.code)
    if sample.launcher is None:
        runpy.run_path(str(file), run_name="__main__")
        return
    # It shares the compiled kernels, but what it tunes must not reach the other tests.
    cache.folder().mkdir(parents=True, exist_ok=True)
    (tmp_path / cache.folder().name).symlink_to(cache.folder().resolve())
    command, variables = [sys.executable, *sample.launcher, file], {**os.environ, "HPEX_HIDET_CACHE": str(tmp_path)}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


def commands(page):
    """The words of each command in a shell block, or in a span of code with no placeholder, less its variables."""
    lines = [line for code in blocks(page, "sh", "") for line in code.replace("\\\n", " ").splitlines()]
    spans = re.findall(r"`((?:\w+=\w+ )*(?:hpex-hidet|make|python) [^`]+)`", prose(page))
    for line in [*lines, *(span for span in spans if not re.search(r"\.\.\.|\[", span))]:
        for command in line.split("&&"):
            words = shlex.split(command, comments=True)
            while words and re.fullmatch(r"\w+=.*", words[0]):
                del words[0]
            if words:
                yield [Path(words[0]).name, *words[1:]]


@each_page
def test_the_commands_parse(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for program, *arguments in commands(page):
        if program == "hpex-hidet":
            assert _cli._parse([word for word in arguments if word != "--help"]).run  # which would exit
        elif program == "make":
            assert {word for word in arguments if "=" not in word} <= set(targets)


@each_page
def test_the_files_extras_and_variables_exist(page):
    text = page.read_text()
    files = re.findall(r"(?<![\w/])(?:examples|tests)/[\w/]+\.py", text)
    assert not [file for file in files if not (ROOT / file).exists()]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r'"\.\[(\w+)\]"', text) + re.findall(r"`(\w+)` extra\b", text)) <= set(extras)
    source = "".join(file.read_text() for file in (ROOT / "hpex_hidet").rglob("*.py"))
    assert not [variable for variable in re.findall(r"HPEX_HIDET_[A-Z_]+", text) if f'"{variable}"' not in source]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


@each_page
def test_the_links_lead_somewhere(page):
    assert not [file for file, _ in links(page) if not file.exists()]
    assert not [(file.name, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)]


def test_the_readme_leads_to_every_page():
    assert INDEX in {file for file, _ in links(README)}
    assert set(PAGES) <= {file for page in (README, INDEX) for file, _ in links(page)}
