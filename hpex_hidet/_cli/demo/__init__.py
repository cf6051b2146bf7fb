"""Run or train a language model on our kernels, and show its error and speed beside plain PyTorch."""

import argparse

import torch

from hpex_hidet._cli.common import device_with_kernels
from hpex_hidet._cli.demo import generation, training
from hpex_hidet._cli.demo.common import Settings
from hpex_hidet._cli.errors import UsageError
from hpex_hidet._runtime import plans

_NEW_TOKENS, _EMULATED_NEW_TOKENS = 64, 3
_PROMPT = "Why is the sky blue?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="a causal language model from Hugging Face or a folder (default: a small built-in one)",
    )
    parser.add_argument("--train", action="store_true", help="take a few training steps, in place of generating")
    parser.add_argument(
        "--prompt", metavar="TEXT", help=f"what to ask --model, or to train it on (default: {_PROMPT!r})"
    )
    parser.add_argument("--tokens", metavar="N", type=int, help=f"how many to generate (default: {_NEW_TOKENS})")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 on a GPU, float32 on the CPU"
    )


def run(arguments: argparse.Namespace) -> int:
    (training if arguments.train else generation).run(_settings(arguments))
    return 0


def _settings(arguments: argparse.Namespace) -> Settings:
    if arguments.prompt is not None and arguments.model is None:
        raise UsageError("--prompt needs --model: the built-in model has random weights and reads no text")
    if arguments.tokens is not None and arguments.tokens < 1:
        raise UsageError(f"--tokens must be at least 1, got {arguments.tokens}")
    if arguments.train and arguments.tokens is not None:
        raise UsageError("--tokens is how many to generate, and --train generates none")
    if arguments.train and arguments.dtype == "float16":
        raise UsageError("--train takes --dtype float32 or bfloat16, got float16, in which AdamW's moments underflow")
    device = device_with_kernels()
    served = plans.device_for(device)
    assert not isinstance(served, str)
    # Many CPUs have no 16-bit matmul, which would then take all the time.
    dtype = getattr(torch, arguments.dtype or ("float32" if served.target.is_cpu else "bfloat16"))
    emulated = served.target.kind == "emulator"
    text = _PROMPT if arguments.prompt is None else arguments.prompt
    new_tokens = arguments.tokens or (_EMULATED_NEW_TOKENS if emulated else _NEW_TOKENS)
    return Settings(device, dtype, emulated, arguments.model, text, new_tokens)
