"""A run with `fp8=True` resumes with its scales and histories.

`GaudiTrainer` loads the checkpoint before it converts the layers, which then start afresh. And the model's own file
has only the first rank's state, or with PEFT none, so each rank keeps its own beside its random state.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hpex_hidet.gaudi._optimum.changes import Wrap


def _file(trainer: Any, checkpoint: str) -> Path:
    return Path(checkpoint, f"fp8_state_{trainer.args.process_index}.pth")


def _fp8_layers(trainer: Any) -> dict[str, Any]:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "save_fp8_meta")}


def _save(save_random_state: Callable[..., None], trainer: Any, output_dir: str) -> None:
    save_random_state(trainer, output_dir)
    if layers := _fp8_layers(trainer):
        torch.save({name: layer.get_extra_state() for name, layer in layers.items()}, _file(trainer, output_dir))


def _load(load_model: Callable[..., None], trainer: Any, resume_from_checkpoint: str, model: Any = None) -> None:
    if trainer.accelerator.fp8_enabled:
        sys.modules["optimum.habana.accelerate.utils"].convert_model(trainer.model)
    load_model(trainer, resume_from_checkpoint, model)
    if (layers := _fp8_layers(trainer)) and (file := _file(trainer, resume_from_checkpoint)).exists():
        for name, state in torch.load(file, weights_only=True).items():
            if name in layers:
                layers[name].set_extra_state(state)


_FAULT = "if not self.is_deepspeed_enabled and not self.is_fsdp_enabled: self._load_from_checkpoint("

CHANGES = [
    Wrap(".trainer", _FAULT, "GaudiTrainer._save_rng_state", _save),
    Wrap(".trainer", _FAULT, "GaudiTrainer._load_from_checkpoint", _load),
]
