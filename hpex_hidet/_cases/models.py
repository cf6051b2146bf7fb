"""Real models' configurations with random weights, so that nothing is downloaded."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor

from hpex_hidet.integrations.transformers import patch

SMALL, LARGE = "SmolLM2-135M", "Llama-3.2-1B"
_SIZE_NAMES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_SIZES = {SMALL: (49152, 576, 1536, 30, 9, 3), LARGE: (128256, 2048, 8192, 16, 32, 8)}
_SETTINGS: dict[str, Any] = {
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100_000.0},
    "tie_word_embeddings": True,
    "eos_token_id": None,
}


def model_and_tokens(name: str, dtype: torch.dtype, device: torch.device, count: int) -> tuple[Any, Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        sizes: dict[str, Any] = dict(zip(_SIZE_NAMES.split(), _SIZES[name], strict=True))
        config = transformers.LlamaConfig(**sizes, **_SETTINGS)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().to(device)
        return model, torch.randint(config.vocab_size, (1, count)).to(device)


def patched_twin(model: Any, **options: Any) -> Any:
    """A patched copy that shares the model's weights."""
    return patch(copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}), **options)


def next_logits(model: Any, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
    """The logits that follow the last token, and the cache with the tokens added."""
    if cache is None:
        cache = transformers.DynamicCache(config=model.config)
    # The cache goes by position, as its keyword differs between releases.
    return model(tokens, None, None, cache, use_cache=True, logits_to_keep=1).logits[:, -1], cache
