"""Each notebook runs from top to bottom, and shows what it should."""

import itertools

import nbclient
import nbformat
import pytest

from hpex_hidet._runtime import cache
from places import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def outputs_of(file, small, folder):
    notebook = nbformat.read(file, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "outputs belong to one machine; clear them"
    (settings,) = [cell for cell in notebook.cells if "SMALL = False" in cell.source]
    settings.source = settings.source.replace("SMALL = False", f"SMALL = {small}")
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def cases():
    """The quick start runs in every `make test`."""
    for file, small in itertools.product(NOTEBOOKS, (True, False)):
        marks = [] if small and file is NOTEBOOKS[0] else [pytest.mark.slow]
        yield pytest.param(file, small, id=f"{file.stem}-{'small' if small else 'full'}", marks=marks)


@pytest.mark.parametrize(("file", "small"), list(cases()))
def test_notebook(file, small, tmp_path, monkeypatch):
    # It shares the compiled kernels, but what it tunes must not reach the other tests.
    cache.folder().mkdir(parents=True, exist_ok=True)
    (tmp_path / cache.folder().name).symlink_to(cache.folder().resolve())
    monkeypatch.setenv("HPEX_HIDET_CACHE", str(tmp_path))
    outputs = outputs_of(file, small, tmp_path)
    shown = {kind for output in outputs for kind in output.get("data", {})}
    assert "text/html" in shown and ("image/png" in shown) == ("plot(" in file.read_text())
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
