"""What the programs share. They run in optimum-habana's environment, and save their findings in a file."""

import sys
import warnings
from collections import Counter
from contextlib import contextmanager

import torch

from hpex_hidet._runtime import events

warnings.filterwarnings("error", ".*(without an HPU graph|without its patch)")

if torch.version.cuda is None:
    # PyPI's torchvision cannot load its library beside a CPU build of torch, and then misses these two at import.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


@contextmanager
def counted_launches():
    """Counts launches by kernel, and those of the multi-tensor kernel by rule."""
    launches = Counter()

    def count(event):
        if isinstance(event, events.Launched):
            launches[getattr(event.build.problem, "rule", event.build.kernel.name)] += 1

    with events.subscribe(count):
        yield launches


def adapt_transformers():
    """Must precede the first use of a model's class, as transformers remembers the one it found."""
    from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

    adapt_transformers_to_gaudi()


def report(findings):
    torch.save(findings, sys.argv[1])
