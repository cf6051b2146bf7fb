"""What generation and training share."""

import importlib
import time
from dataclasses import dataclass
from typing import Any

import torch

from hpex_hidet._cli.errors import UsageError
from hpex_hidet._ops._core.geometry import dtype_name
from hpex_hidet._runtime import cpu


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    emulated: bool
    model: str | None
    text: str
    new_tokens: int

    @property
    def exact_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype is torch.float32 else torch.float32

    def heading(self, title: str) -> str:
        if self.emulated:
            place = "the emulator, which runs the CUDA programs without a GPU"
        elif self.device.type == "cuda":
            place = torch.cuda.get_device_name(self.device)
        else:
            place = f"{cpu.model_name()}, {torch.get_num_threads()} threads"
        return f"{title}\n{dtype_name(self.dtype)} on {place}\n"


def load_tokenizer(name: str) -> Any:
    try:
        for module in ("transformers", "hpex_hidet.integrations.transformers"):
            importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"--model needs transformers 5 or later: pip install -U transformers ({error})") from None
    return _load("AutoTokenizer", name)


def load_model(name: str, dtype: torch.dtype) -> Any:
    return _load("AutoModelForCausalLM", name, dtype=dtype)


def _load(kind: str, name: str, **options: Any) -> Any:
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load the model {name!r}: {error}") from None


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def count_parameters(model: torch.nn.Module) -> str:
    return f"{sum(weight.numel() for weight in model.parameters()):,} parameters"
