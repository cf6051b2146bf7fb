"""llama.cpp as a peer: a Llama model written as a GGUF file, and run through llama-cpp-python's C interface."""

import tempfile
import weakref
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy
import torch
from torch import Tensor

_FORMATS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def _with_neighbours_paired(weight: Tensor, heads: int) -> Tensor:
    """Its RoPE turns neighbouring channels, where transformers' turns a head's halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _write(model: Any, file: Path, width: str) -> None:
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    turned = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in model.named_parameters():
        heads = turned.get(name.split(".")[-2])
        values = (_with_neighbours_paired(weight, heads) if heads else weight).detach().float().numpy()
        kind = gguf.GGMLQuantizationType[_FORMATS[width] if weight.dim() == 2 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _say_nothing(level: int, text: bytes, data: object) -> None:
    pass


class LlamaCpp:
    """On the CPU, with as many threads as torch has and otherwise its own defaults."""

    def __init__(self, model: Any, width: str, most_tokens: int) -> None:
        llama_cpp.llama_log_set(_say_nothing, None)
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory(prefix="hpex_hidet-") as folder:
            _write(model, file := Path(folder, "model.gguf"), width)
            loaded = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads = most_tokens, torch.get_num_threads()
        settings.n_threads_batch = settings.n_threads
        self._context = loaded and llama_cpp.llama_init_from_model(loaded, settings)
        if not self._context:
            raise RuntimeError("llama.cpp cannot load the model")
        self._vocabulary = model.config.vocab_size
        weakref.finalize(self, _free, self._context, loaded)

    def read(self, tokens: list[int]) -> Any:
        """The logits that follow the last token, in a NumPy array that the next call overwrites."""
        items = (llama_cpp.llama_token * len(tokens))(*tokens)
        if status := llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(items, len(tokens))):
            raise RuntimeError(f"llama_decode failed with {status}")
        return numpy.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), [self._vocabulary])

    def keep_only(self, tokens: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, tokens, -1)


def _free(context: Any, model: Any) -> None:
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
