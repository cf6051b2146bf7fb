"""A tiny model of any causal family that transformers has, and its comparison with the stock one."""

import copy
import warnings

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hpex_hidet.integrations.transformers import patch
from tiny_models import randomised

CAUSAL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, MOST_PARAMETERS = 104, 20_000_000
TOKENS = torch.randint(3, 64, (2, 40), generator=torch.Generator().manual_seed(0))

# By the names that configs give them. Few widths, so that few programs are compiled.
_SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim "
    "hidden_size_global lru_width",
    32: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim moe_intermediate_size "
    "ffn_hidden_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp dense_intermediate_size "
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank moe_shared_expert_intermediate_size",
    16: "head_dim v_head_dim d_kv d_head kv_channels qk_head_dim global_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_key_value_heads "
    "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    12: "sliding_window attention_chunk_size",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_CHAOTIC = {"dory"}
"""With our large weights, its stock gradients in float32 are off by most of their size. So it keeps its own."""


def _settings(config):
    settings = {name: size for size, names in _SIZES.items() for name in names.split() if name in vars(config)}
    if getattr(config, "sliding_window", None) is None:
        settings.pop("sliding_window", None)
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in settings else {})
    if kinds := list(dict.fromkeys(vars(config).get("layer_types") or ())):
        settings["layer_types"] = (kinds * 2)[:2]
    return settings | {name: _settings(own) for name in config.sub_configs if (own := getattr(config, name, None))}


def tiny(family, attention="eager", **changes):
    """None if the family cannot be made small in this way, or its stock model does not run then."""
    try:
        with warnings.catch_warnings(action="ignore"):
            settings = _settings(transformers.AutoConfig.for_model(family)) | changes
            config = transformers.AutoConfig.for_model(family, **settings)
            with torch.device("meta"):
                if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                    return None
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation=attention, dtype="float32"
            )
            model = model.eval() if family in _CHAOTIC else randomised(model)
            return model if training_step(copy.deepcopy(model))["loss"].isfinite() else None
    except Exception:
        return None


def training_step(model, is_padded=False):
    mask = torch.ones_like(TOKENS)
    mask[1, 31:] = not is_padded
    model.zero_grad()
    output = model(input_ids=TOKENS, attention_mask=mask, labels=TOKENS.where(mask == 1, -100), use_cache=False)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": output.loss.detach(), "logits": output.logits.detach()[mask == 1], **gradients}


def patched_copy(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hpex_hidet's patch skipped")
        return patch(copy.deepcopy(model))


def assert_trains_alike(model, stock):
    """Many stock models round to float32 inside, so there is no float64 one to measure both against."""
    for is_padded in (False, True):
        ours, theirs = training_step(model, is_padded), training_step(stock, is_padded)
        assert ours.keys() == theirs.keys()
        largest = max(gradient.abs().max() for gradient in list(theirs.values())[2:])
        for name, expected in theirs.items():
            floor = 0 if name in ("loss", "logits") else 1e-6 * largest  # some gradients are zero but for rounding
            assert (ours[name] - expected).abs().max() <= 1e-4 * expected.abs().max() + floor, (name, is_padded)


class AtenCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "aten" and not getattr(result, "is_meta", False):
            self.calls.append((op.overloadpacket.__name__, result.shape if isinstance(result, torch.Tensor) else ()))
        return result
