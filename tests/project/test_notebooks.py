"""Each notebook runs from top to bottom, and shows what it should."""

import itertools

import pytest

from tools import notebooks
from tools.notebooks import NOTEBOOKS


def assert_shows_results(notebook):
    outputs = notebooks.outputs_of(notebook)
    shown = {kind for output in outputs for kind in output.get("data", {})}
    has_plot = any("plot(" in cell.source for cell in notebook.cells)
    assert "text/html" in shown and ("image/png" in shown) == has_plot
    assert not [output for output in outputs if output.output_type == "error" or "Warning" in output.get("text", "")]


def cases():
    """The quick start runs in every `make test`."""
    for file, small in itertools.product(NOTEBOOKS, (True, False)):
        marks = [] if small and file is NOTEBOOKS[0] else [pytest.mark.slow]
        yield pytest.param(file, small, id=f"{file.stem}-{'small' if small else 'full'}", marks=marks)


@pytest.mark.parametrize(("file", "small"), list(cases()))
def test_notebook(file, small):
    notebook = notebooks.read(file)
    (settings,) = [cell for cell in notebook.cells if "SMALL = False" in cell.source]
    settings.source = settings.source.replace("SMALL = False", f"SMALL = {small}")
    notebooks.run(notebook)
    assert_shows_results(notebook)


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_it_is_stored_with_small_outputs(file):
    """`make notebook-outputs` stores them."""
    notebook = notebooks.read(file)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert_shows_results(notebook)
    assert file.stat().st_size <= notebooks.MOST_BYTES and not notebooks.LOCAL_PATH.findall(file.read_text())
