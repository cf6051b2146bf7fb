"""Runs notebooks, and stores them with their outputs, kept small: `python -m tools.notebooks [FILE ...]`."""

import base64
import io
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbclient
import nbformat
from PIL import Image

from hpex_hidet._runtime import cache

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
MOST_BYTES = 150_000
LOCAL_PATH = re.compile(r"(?<![\w./<:-])/(?:home|Users|root|tmp|var|opt|usr|mnt|work)\b(?:/[\w.+-]+)*/(?=[\w.+-])")
"""The folders of an absolute path."""
_COLOURS = 64


def read(file: Path) -> Any:
    return nbformat.read(file, as_version=4)


def outputs_of(notebook: Any) -> list[Any]:
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def run(notebook: Any) -> None:
    """It shares the compiled kernels, but neither sees what was tuned before nor leaves what it tunes."""
    cache.folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, cache.folder().name).symlink_to(cache.folder().resolve())
        client = nbclient.NotebookClient(
            notebook, timeout=600, record_timing=False, coalesce_streams=True, resources={"metadata": {"path": folder}}
        )
        client.execute(env={**os.environ, "HPEX_HIDET_CACHE": folder})


def _with_palette(png: str) -> str:
    picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGBA")
    opaque = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    opaque.quantize(_COLOURS, Image.Quantize.MAXCOVERAGE).save(smaller := io.BytesIO(), "PNG", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


def _without_paths(text: str) -> str:
    return LOCAL_PATH.sub("", text.replace(f"{ROOT}/", ""))


def shrink(notebook: Any) -> None:
    """Keeps one form of each output, and nothing that names this machine's files or Python."""
    notebook.metadata.language_info = {"name": "python"}
    for output in outputs_of(notebook):
        if "text" in output:
            output.text = _without_paths(output.text)
        elif "image/png" in output.data:
            output.data = {"image/png": _with_palette(output.data["image/png"])}
        else:
            richest = min(output.data, key=lambda kind: kind == "text/plain")
            output.data = {richest: _without_paths(output.data[richest])}


def store(file: Path) -> None:
    run(notebook := read(file))
    shrink(notebook)
    text = nbformat.writes(notebook) + "\n"
    if (size := len(text.encode())) > MOST_BYTES:
        sys.exit(f"{file.name} may have {MOST_BYTES} bytes, and would have {size}; show fewer or smaller outputs")
    file.write_text(text)
    print(f"{file.name}: {size // 1000} kB")


if __name__ == "__main__":
    for file in list(map(Path, sys.argv[1:])) or NOTEBOOKS:
        store(file)
