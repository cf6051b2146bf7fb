"""Tiny text models on padded batches, in each of optimum-habana's ways. Outside Gaudi mode, this gives the references.

The findings are keyed by family, task and way. Each is a tensor, or the error that was raised.
"""

import copy
import inspect
import warnings

import cases
import torch
from cases import DENSE, GROUPED, TEXT
from common import adapt_transformers, report

IN_GAUDI_MODE = hasattr(torch, "hpu")
DEVICE = "hpu" if IN_GAUDI_MODE else "cpu"

_WINDOW = {"sliding_window": 5}
_QWEN_WINDOW = {**_WINDOW, "use_sliding_window": True, "max_window_layers": 1}
_GEMMA = {**GROUPED, **_WINDOW, "query_pre_attn_scalar": 100, "layer_types": ["sliding_attention", "full_attention"]}
_DEEPSEEK = {
    **cases.QWEN_MOE,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 8,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "moe_layer_freq": 1,
    "ep_size": 1,
    "seq_aux": True,
}
FAMILIES = {
    "llama": GROUPED,
    "llama, dropping everything": {**GROUPED, "attention_dropout": 1.0},
    "mistral": {**GROUPED, **_WINDOW},
    "mixtral": cases.MIXTRAL,
    "mixtral, window": {**cases.MIXTRAL, **_WINDOW},
    "qwen2": {**GROUPED, **_QWEN_WINDOW},
    "qwen3": {**GROUPED, **_QWEN_WINDOW},
    "qwen2_moe": {**cases.QWEN_MOE, **_QWEN_WINDOW, "shared_expert_intermediate_size": 64},
    "qwen3_moe": {**cases.QWEN_MOE, **_QWEN_WINDOW},
    "gemma": GROUPED,
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0},
    "gemma2, no cap": {**_GEMMA, "attn_logit_softcapping": None},
    "gemma3_text": _GEMMA,
    "starcoder2": {**GROUPED, **_WINDOW},
    "gpt_oss": {**cases.MIXTRAL, **_WINDOW, "num_attention_heads": 4, "num_key_value_heads": 2},
    "deepseek_v2": {**_DEEPSEEK, "scoring_func": "softmax"},
    "deepseek_v3": _DEEPSEEK,
    "falcon": TEXT,
    "falcon, alibi": {**TEXT, "alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "gpt_neo": {**TEXT, "attention_types": [[["global", "local"], 1]], "window_size": 5, "num_layers": 2},
    "gptj": {**TEXT, "rotary_dim": 32},
    "opt": {**TEXT, "ffn_dim": 128},
    "xglm": {**TEXT, "ffn_dim": 128},
    "olmo, fused": {**DENSE, "attn_implementation": "gaudi_fused_sdpa"},
    "stablelm": {**DENSE, "num_key_value_heads": 1},
    **dict.fromkeys(["phi", "gpt_neox", "persimmon"], DENSE),
    **dict.fromkeys(["gpt2", "gpt_bigcode", "bloom", "mpt", "mamba", "falcon_mamba"], TEXT),
}
WITH_MASKS_OF_RANK_4 = "llama", "mixtral", "qwen2", "gemma", "gemma2", "phi", "gpt2"

TOKENS, _LENGTHS, _PLACE = cases.TOKENS[:3, :12], torch.tensor([[9], [12], [4]]), torch.arange(12)
FULL, LEFT, RIGHT = torch.ones_like(TOKENS), (_PLACE >= 12 - _LENGTHS).long(), (_PLACE < _LENGTHS).long()

FLASH = {"use_flash_attention": True}
CAUSAL = {**FLASH, "flash_attention_causal_mask": True}
LENGTHS = {**CAUSAL, "valid_sequence_lengths": _LENGTHS.flatten()}
ATTENTION = {"plain": {}, "flash": FLASH, "causal": CAUSAL}
PADDED = {**ATTENTION, "lengths": LENGTHS}
CACHES = {
    "growing": {"static_shapes": False},
    "no cache": {"use_cache": False},
    "reused": {"reuse_cache": True, "trim_logits": True},
    "buckets": {"bucket_size": 5},
    "internal buckets": {"bucket_size": 5, "bucket_internal": True},
    "graphs": {"hpu_graphs": True},
}
LENGTHS_ALONE = {"lengths alone": {**LENGTHS, "attention_mask": None}}
WRONG_LENGTHS = {"wrong lengths": {**LENGTHS, "valid_sequence_lengths": _LENGTHS.flatten() - 1}}
GENERATING = PADDED | CACHES | {f"lengths, {name}": LENGTHS | options for name, options in CACHES.items()}
GENERATING["lengths, growing, no cache"] = LENGTHS | CACHES["growing"] | CACHES["no cache"]


def on_device(**options):
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in options.items()}


def logits(model, mask, **options):
    real = (FULL if mask is None else mask).bool()
    return model(**on_device(**{"input_ids": TOKENS * real, "attention_mask": mask} | options)).logits.cpu()[real]


def training(model, mask, **options):
    """Dropout is off, unless it drops everything."""
    for module in model.train().modules():
        for name, value in vars(module).items():
            if (name == "p" or "drop" in name) and isinstance(value, float) and value < 1:
                setattr(module, name, 0.0)
    return logits(model, mask, use_cache=False, **options)


def generation(model, mask, **options):
    """The scores at each step of greedy decoding."""
    if options.get("hpu_graphs"):
        torch.hpu.wrap_in_hpu_graph(model)
        flipped = {name: value.flip(0) if torch.is_tensor(value) else value for name, value in options.items()}
        _scores(model, TOKENS.flip(0), mask.flip(0), flipped)  # records the graphs, with other padding
    return _scores(model, TOKENS, mask, options)


def _scores(model, tokens, mask, options):
    steps = []

    def keep(_, scores):
        steps.append(scores.cpu().clone())
        return scores

    endless = {"lazy_mode": True, "ignore_eos": True} if IN_GAUDI_MODE else {"eos_token_id": 1000}
    inputs = on_device(**{"input_ids": tokens * mask, "attention_mask": mask} | options)
    model.generate(**inputs, **endless, max_new_tokens=6, do_sample=False, logits_processor=[keep])
    return torch.stack(steps)


def by_hand(model, ends, **options):
    """A loop of the program's own, which feeds the tokens in pieces."""
    cache, start = None, 0
    for end in ends:
        inputs = on_device(input_ids=TOKENS[:, start:end], attention_mask=FULL[:, :end])
        output = model(**inputs, past_key_values=cache, use_cache=True, **options)
        cache, start = output.past_key_values, end
    return output.logits.cpu()


def packed(model, bias, ones_and_zeros=False):
    sees = (_PLACE[:, None] >= _PLACE) & ((_PLACE < 5) == (_PLACE[:, None] < 5))
    mask = sees.float() if ones_and_zeros else torch.where(sees, bias * _PLACE, torch.finfo().min)
    return logits(model, None, attention_mask=mask.expand(3, 1, 12, 12))


def embeddings_afterwards(model, _):
    embeddings = model.get_input_embeddings()(TOKENS.to(DEVICE))
    model(inputs_embeds=embeddings, attention_mask=FULL.to(DEVICE))
    return embeddings.cpu()


def tasks_of(family):
    """Each has a function, its argument and its ways."""
    yield "no mask", logits, None, ATTENTION
    yield "unpadded", logits, FULL, ATTENTION
    yield "left", logits, LEFT, PADDED | LENGTHS_ALONE | WRONG_LENGTHS
    yield "right", logits, RIGHT, PADDED
    yield "training", training, RIGHT, PADDED
    yield "generate", generation, LEFT, GENERATING | LENGTHS_ALONE | WRONG_LENGTHS
    yield "embeddings", embeddings_afterwards, None, {"plain": {}}
    if family in ("llama", "bloom", "opt"):  # with a window, transformers' own result comes from rows that see nothing
        yield "generate, right", generation, RIGHT, GENERATING
    if "mamba" not in family:
        yield "by hand", by_hand, (1, 2, 4, 8, 9), ATTENTION
    if family in WITH_MASKS_OF_RANK_4:
        yield "packed, with a bias", packed, 0.25, {"plain": {}}
    if family == "llama":
        yield "packed", packed, 0.0, {"plain": {}, "ones and zeros": {"ones_and_zeros": True}}


def takes(model, options):
    of_some_models = {"use_flash_attention", "valid_sequence_lengths", "reuse_cache"} & options.keys()
    return of_some_models <= inspect.signature(model.forward).parameters.keys()


@torch.no_grad()
def findings_of(family, config):
    if not IN_GAUDI_MODE:  # transformers' eager Falcon adds its slopes twice, and its other attention has no soft cap
        config = {**config, "attn_implementation": "sdpa" if "alibi" in family else "eager"}
    model = cases.seeded(family.partition(",")[0], "CausalLM", {"max_position_embeddings": 64} | config)
    for task, function, argument, ways in tasks_of(family):
        for way, options in ways.items() if IN_GAUDI_MODE else [("plain", {})]:
            if takes(model, options):
                try:
                    yield (family, task, way), function(copy.deepcopy(model).to(DEVICE), argument, **options)
                except Exception as error:
                    yield (family, task, way), repr(error)


torch.set_num_threads(1)  # the models are too small to share
warnings.filterwarnings("ignore", "(GaudiGptOss|GaudiBloom|DeepseekV.|Olmo)ForCausalLM runs without an HPU graph")
if IN_GAUDI_MODE:
    adapt_transformers()
report({key: finding for family, config in FAMILIES.items() for key, finding in findings_of(family, config)})
