"""Flash attention gives what eager attention does.

With `flash_attention_causal_mask`, optimum-habana drops the mask, and with it the padding and the sliding window.
`FusedSDPA` takes both the mask and `is_causal`, so it still skips the keys that lie ahead.
"""

from collections.abc import Callable
from typing import Any

from hpex_hidet.gaudi._optimum.changes import Edit, Wrap

_SHARDING = "llama qwen2 qwen3 qwen3_moe"
_WITH_DROPOUT = f"{_SHARDING} qwen2_moe mistral mixtral gemma gemma2 gemma3 starcoder2 deepseek_v2"
_WHOLE_PROMPT = "query_states.shape[-2] == key_states.shape[-2]"  # `is_causal` puts the first query at the first key
# Under sequence parallelism the mask covers only this rank's tokens, so it cannot go with all the keys.
_IF_SHARDED = "if parallel_state.sequence_parallel_is_initialized() else"


def _refusing_what_it_lacks(attend: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    for name, meaning in {"softcap": "a soft cap", "s_aux": "attention sinks"}.items():
        if options.get(name) is not None:
            raise ValueError(f'attn_implementation must be "eager" for a model with {meaning}, got "gaudi_fused_sdpa"')
    return attend(*arguments, **options)


_KEEPING_THE_MASK = [
    *(
        Edit(
            places,
            "value_states, None, 0.0, True, None",
            f"value_states, attention_mask, 0.0, {_WHOLE_PROMPT}, {scale}",
        )
        for places, scale in [
            ("qwen2_moe mistral gemma starcoder2 baichuan", "None"),
            ("gemma2 gemma3", "self.scaling"),
            ("deepseek_v2", "self.softmax_scale"),
        ]
    ),
    Edit("qwen2_moe deepseek_v2", 'valid_sequence_lengths, "left",', 'None, "None",'),
    Edit(
        _SHARDING,
        "value_states, None, 0.0, True,",
        f"value_states, None {_IF_SHARDED} attention_mask, 0.0, {_WHOLE_PROMPT},",
    ),
    Edit(_SHARDING, 'valid_sequence_lengths, "left",', f'valid_sequence_lengths {_IF_SHARDED} None, "left",'),
    Edit("chatglm", "value_layer, None, self.dropout_rate,", "value_layer, attention_mask, self.dropout_rate,"),
    Edit("falcon", "None if is_causal else attention_mask", "attention_mask"),
    Edit(  # longer prompts go in blocks of queries
        "gpt_bigcode",
        "attention_mask = None use_causal_mask = True",
        "use_causal_mask = query.shape[-2] == key.shape[-2] <= 8192",
    ),
]

# The soft cap needs eager attention. The last edit also finds the calls that were given their masks above.
_KEEPING_THE_OPTIONS = [
    Wrap(
        ".integrations.gaudi_fused_sdpa_attention",
        "is_causal, scaling, softmax_mode,",
        "gaudi_fused_sdpa_attention_forward",
        _refusing_what_it_lacks,
    ),
    Edit("gemma2", "if use_flash_attention and FusedSDPA", "{} and self.attn_logit_softcapping is None"),
    Edit("gemma2 gemma3", "0.0, False, None", "0.0, False, self.scaling"),
    Edit("deepseek_v2", "0.0, False, None", "0.0, False, self.softmax_scale"),
    Edit(_WITH_DROPOUT, "attention_mask, 0.0,", "attention_mask, self.attention_dropout if self.training else 0.0,"),
]

CHANGES = _KEEPING_THE_MASK + _KEEPING_THE_OPTIONS
