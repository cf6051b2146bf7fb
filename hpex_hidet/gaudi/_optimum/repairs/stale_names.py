"""Models that would raise, as they use names that transformers 4.55 lacks or leave out an argument."""

from typing import Any

from torch import Tensor

from hpex_hidet.gaudi._optimum.changes import Edit


def split_heads(heads: int, states: Tensor, *_: Any) -> Tensor:
    return states.unflatten(-1, (heads, -1)).transpose(1, 2).contiguous()


CHANGES = [
    Edit("starcoder2", 'sliding_window=getattr(self.config, "sliding_window", None),', "{} input_shape=input_shape,"),
    Edit(
        "starcoder2 gemma2 gemma3",
        "(batch_size, self.num_key_value_heads,",
        "(batch_size, self.config.num_key_value_heads,",
    ),
    Edit(
        "gemma",
        "kv_seq_len += past_key_value[0].shape[-2]",
        "kv_seq_len += (past_key_value[0] if reuse_cache else past_key_value[0].shape)[-2]",
    ),
    Edit("gemma2 gemma3", "past_key_value = (past_key, past_value)", "past_key_value = [past_key, past_value]"),
    Edit("stablelm persimmon", "past_key_values.get_usable_length(seq_length)", "past_key_values.get_seq_length()"),
    Edit("xlm_roberta", "self.transpose_for_scores(", "_repairs.stale_names.split_heads(self.num_attention_heads, "),
    Edit("xglm", "self._shape(", "_repairs.stale_names.split_heads(self.num_heads, "),
]
