"""Measures what small weights cost a language model in accuracy, beside plain rounding in groups of 32.

python examples/perplexity.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from hpex_hidet.integrations.transformers import patch

WINDOW, GROUP = 512, 32


def nearest(groups: Tensor, bits: int) -> Tensor:
    """The largest magnitude of each group takes the lowest code."""
    lowest = -(2 ** (bits - 1))
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / lowest
    return (groups / scales).nan_to_num().round().clamp(lowest, -lowest - 1) * scales


def nearest_with_offset(groups: Tensor, bits: int) -> Tensor:
    """The codes span each group from its least to its greatest, which takes a second number a group."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = (high - low) / (2**bits - 1)
    return ((groups - low) / scales).nan_to_num().round() * scales + low


def rounded(model: nn.Module, method: Callable[[Tensor, int], Tensor], bits: int) -> nn.Module:
    """The same layers as `patch` rounds, with the results in wide weights."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear | Conv1D):
            matrix = layer.weight.mT if isinstance(layer, Conv1D) else layer.weight
            groups = nn.functional.pad(matrix.float(), (0, -matrix.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
            matrix.copy_(method(groups, bits).flatten(1)[:, : matrix.shape[1]])
    return patch(model)


VARIANTS = {
    "bfloat16": patch,
    'weights="int8"': partial(patch, weights="int8"),
    "plain rounding to 8 bits": partial(rounded, method=nearest, bits=8),
    'weights="int4"': partial(patch, weights="int4"),
    "plain rounding to 4 bits": partial(rounded, method=nearest, bits=4),
    "the same, with an offset": partial(rounded, method=nearest_with_offset, bits=4),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, the help topics that come with Python")
    parser.add_argument("--windows", type=int, default=12, help=f"of {WINDOW} tokens, spread evenly over the text")
    options = parser.parse_args()

    text = options.text.read_text() if options.text else "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    if not 0 < options.windows <= (count := len(tokens) // WINDOW):
        parser.error(f"--windows must be from 1 to the text's {count}, got {options.windows}")
    windows = tokens.unfold(0, WINDOW, WINDOW)[:: count // options.windows][: options.windows, None]
    stock = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    for name, change in VARIANTS.items():
        model = change(copy.deepcopy(stock))
        loss = torch.stack([model(window, labels=window).loss for window in windows]).mean()
        print(f"{name:26} perplexity {loss.exp():.3f}   {model.get_memory_footprint() / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
