"""`demo --train`: two copies of a model learn one sequence, with the same maths."""

import copy
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

from hpex_hidet._cases.updates import fused_update, pytorch_update
from hpex_hidet._cli.demo import tiny_llama
from hpex_hidet._cli.demo.common import Settings, count_parameters, load_model, load_tokenizer, now
from hpex_hidet._cli.errors import UsageError

_TOKENS, _PRETRAINED_TOKENS, _EMULATED_TOKENS = 2048, 512, 24
_STEPS, _EMULATED_STEPS = 6, 3
_RATE = 1e-4


@dataclass
class _Learner:
    model: nn.Module
    loss: Callable[[], Tensor]
    update: Callable[[], None]
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    saved_bytes: int = 0

    def step(self, device: torch.device) -> None:
        started = now(device)
        loss = self.loss() if self.losses else self._loss_counting_memory()
        loss.backward()
        self.update()
        self.seconds.append(now(device) - started)
        self.losses.append(loss.item())

    def _loss_counting_memory(self) -> Tensor:
        weights, sizes = {weight.untyped_storage().data_ptr() for weight in self.model.parameters()}, {}

        def count(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss = self.loss()
        self.saved_bytes = sum(size for address, size in sizes.items() if address not in weights)
        return loss


def run(settings: Settings) -> None:
    title, pytorch, ours = _built_in(settings) if settings.model is None else _pretrained(settings.model, settings)
    print(settings.heading(title), flush=True)
    for _ in tqdm(range(_EMULATED_STEPS if settings.emulated else _STEPS), "Training", leave=False, unit="step"):
        pytorch.step(settings.device)
        ours.step(settings.device)
    _show_table(pytorch, ours, settings)


def _built_in(settings: Settings) -> tuple[str, _Learner, _Learner]:
    size, length = (tiny_llama.EMULATED_SIZE, _EMULATED_TOKENS) if settings.emulated else (tiny_llama.SIZE, _TOKENS)
    torch.manual_seed(0)
    model = tiny_llama.TinyLlama(size, length).to(settings.device, settings.dtype)
    twin, tokens = copy.deepcopy(model), torch.randint(size.vocabulary, (1, length + 1)).to(settings.device)
    return (
        f"A Llama-style model with random weights, {count_parameters(model)}, learning {length} random tokens",
        _Learner(model, partial(model.loss, tiny_llama.PYTORCH, tokens), pytorch_update(model, _RATE)),
        _Learner(twin, partial(twin.loss, tiny_llama.HPEX_HIDET, tokens), fused_update(twin, _RATE)),
    )


def _pretrained(name: str, settings: Settings) -> tuple[str, _Learner, _Learner]:
    text = load_tokenizer(name).encode(settings.text, add_special_tokens=False)
    from hpex_hidet.integrations.transformers import patch

    if not text:
        raise UsageError(f"--prompt must have at least one token, got {settings.text!r}")
    length = _EMULATED_TOKENS if settings.emulated else _PRETRAINED_TOKENS
    tokens = torch.tensor([(text * length)[:length]], device=settings.device)

    def loss(model: Any) -> Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    model = load_model(name, settings.dtype).to(settings.device)
    twin = patch(copy.deepcopy(model))
    return (
        f"{name}, {count_parameters(model)}, learning the prompt repeated to {length} tokens",
        _Learner(model, partial(loss, model), pytorch_update(model, _RATE)),
        _Learner(twin, partial(loss, twin), fused_update(twin, _RATE)),
    )


def _show_table(pytorch: _Learner, ours: _Learner, settings: Settings) -> None:
    def compared(label: str, unit: str, theirs: float, mine: float) -> list[str]:
        return [label, f"{theirs:.1f} {unit}", f"{mine:.1f} {unit}", f"{theirs / mine:.2f}x"]

    losses = enumerate(zip(pytorch.losses, ours.losses, strict=True), 1)
    rows = [[f"Loss at step {step}", *(f"{loss:.5f}" for loss in pair), ""] for step, pair in losses]
    rows.append(compared("Saved for backward", "MB", pytorch.saved_bytes / 1e6, ours.saved_bytes / 1e6))
    if settings.emulated:
        note = "There are no times, as the emulator's speed says nothing of a GPU's."
    else:
        note = "Times are medians of the steps after the first, taken in turns."
        rows.append(
            compared("Each step", "ms", *(1e3 * statistics.median(each.seconds[1:]) for each in (pytorch, ours)))
        )
    print(
        tabulate(rows, ["", "PyTorch", "hpex_hidet", "Gain"], disable_numparse=True, colalign=["left", *["right"] * 3])
    )
    print(f"\nA step is forward, backward, clipping and AdamW, which on PyTorch's side has fused=True.\n{note}")
