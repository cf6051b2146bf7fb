import re
import runpy
import sys

import torch

from places import ROOT

DLRM = str(ROOT / "examples" / "dlrm.py")


def train(monkeypatch, capsys, main):
    monkeypatch.setattr(sys, "argv", [DLRM, "--steps", "80"])
    main()
    report = capsys.readouterr().out
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", report)], report


def test_the_loss_falls_because_the_tables_learn(monkeypatch, capsys):
    example = runpy.run_path(DLRM)
    losses, report = train(monkeypatch, capsys, example["main"])
    assert losses[-1] < 0.7 * losses[0]
    assert re.search(r"[1-9]\d* bad ids", report)

    forward = example["Embeddings"].forward
    monkeypatch.setattr(example["Embeddings"], "forward", lambda *arguments: forward(*arguments).detach())
    with_frozen_tables, _ = train(monkeypatch, capsys, example["main"])
    assert losses[-1] < 0.9 * with_frozen_tables[-1]


def test_each_feature_reaches_its_own_table_and_comes_back_in_place():
    example = runpy.run_path(DLRM)
    embeddings, ids = example["Embeddings"](), torch.arange(6)
    pooled = embeddings(torch.ones(6, 1, dtype=torch.int64), ids).view(6, -1)
    first_rows = torch.tensor([1900, 0, 1920, 1500, 1800, 1000])
    assert torch.equal(pooled, embeddings.weights.view(-1, 16)[first_rows + ids])
