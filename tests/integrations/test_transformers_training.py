"""Training patched models: padded, windowed and packed batches, and Hugging Face's own tools."""

import copy

import peft
import pytest
import torch
import transformers

from helpers import recorded, run_python
from hpex_hidet._runtime import events
from hpex_hidet.integrations.transformers import patch
from tiny_models import assert_as_accurate, build

TOKENS = torch.randint(1, 64, (2, 50), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.arange(50)
BATCHES = {
    "unpadded": {},
    "padded on the left": {"attention_mask": (torch.tensor([[0], [13]]) <= POSITIONS).long()},
    "padded on the right": {"attention_mask": (torch.tensor([[50], [21]]) > POSITIONS).long()},
    "with gaps": {"attention_mask": (POSITIONS % torch.tensor([[99], [7]]) != 3).long()},
    "packed": {"position_ids": POSITIONS % torch.tensor([[33], [11]])},
}


def logits_and_gradients(model, **inputs):
    logits = model(TOKENS, use_cache=False, **inputs).logits
    logits = logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(logits.square().mean(), trained)
    return torch.cat([tensor.flatten() for tensor in (logits.detach() / 10, *gradients)])


def attention_problems(launches):
    return [launch.build.problem for launch in launches if launch.build.kernel.family == "attention"]


@pytest.mark.parametrize("window", [None, 9], ids=["full", "windowed"])
@pytest.mark.parametrize("batch", BATCHES)
def test_trains_without_a_dense_mask(batch, window):
    stock = build("mistral", sliding_window=window).train()
    model, masks = patch(copy.deepcopy(stock)), []
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda module, arguments, keywords: masks.append(keywords["attention_mask"]), with_kwargs=True
    )
    with recorded(events.Launched) as launches:
        assert_as_accurate(model, stock, lambda each: logits_and_gradients(each, **BATCHES[batch]))
    assert "attention_backward" in {launch.build.kernel.name for launch in launches}
    assert all(mask is None or mask.made is None for mask in masks)
    assert {problem.mask for problem in attention_problems(launches)} == {"bool" if batch == "with gaps" else None}


@pytest.mark.parametrize("batch", ["unpadded", "padded on the left", "with gaps"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("window", [None, 9, 30])
@torch.no_grad()
def test_long_chunks_of_a_prompt_use_spans(window, static, batch):
    mask = BATCHES[batch].get("attention_mask", torch.ones_like(TOKENS))

    def call(model):
        options = {"max_cache_len": 60} if static else {}
        cache = (transformers.StaticCache if static else transformers.DynamicCache)(config=model.config, **options)
        chunks = [model(TOKENS[:, a:b], mask[:, :b], None, cache).logits for a, b in ((0, 20), (20, 49), (49, 50))]
        return torch.cat(chunks, dim=1)[mask.bool()]

    stock = build("mistral", sliding_window=window)
    with recorded(events.Launched) as launches:
        assert_as_accurate(patch(copy.deepcopy(stock)), stock, call)
    assert any(problem.spans for problem in attention_problems(launches))


def test_generate_hands_its_own_spans_back_to_the_model():
    stock, options = build("qwen2"), {**BATCHES["padded on the left"], "max_new_tokens": 3, "do_sample": False}
    tokens = patch(copy.deepcopy(stock)).generate(TOKENS, cache_implementation="static", **options)
    assert torch.equal(tokens, stock.generate(TOKENS, **options))


@pytest.mark.parametrize("batch", ["padded on the left", "packed"])
def test_a_compiled_model_trains(batch):
    model = patch(build("mistral", sliding_window=9))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(logits_and_gradients(each, **BATCHES[batch]) for each in (compiled, model)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_dropout_changes_no_gradient(reentrant):
    def gradients(model):
        torch.manual_seed(0)
        model(TOKENS, labels=TOKENS, use_cache=False, **BATCHES["padded on the right"]).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    model = patch(build("llama", attention_dropout=0.2)).train()
    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with recorded(events.Launched) as launches:
        torch.testing.assert_close(gradients(checkpointed), gradients(model))
    assert all(problem.dropout for problem in attention_problems(launches))


@pytest.mark.parametrize("patched_first", [True, False])
def test_lora(patched_first):
    def adapted(model):
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, settings)

    model = adapted(patch(build("llama"))) if patched_first else patch(adapted(build("llama")))
    with recorded(events.Launched) as launches:
        assert_as_accurate(model, adapted(build("llama")), logits_and_gradients)
    assert {launch.build.kernel.family for launch in launches} == {
        "rms_norm",
        "rope",
        "attention",
        "gemm",
        "activation",
    }


def test_trainer_in_bfloat16_follows_the_stock_model(tmp_path):
    from hpex_hidet.optimizers import AdamW

    def losses(model, is_ours):
        mask = BATCHES["padded on the right"]["attention_mask"]
        examples = [
            {"input_ids": ids, "attention_mask": real, "labels": ids.where(real == 1, -100)}
            for ids, real in zip(TOKENS, mask, strict=True)
        ]
        settings = transformers.TrainingArguments(
            tmp_path,
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=True,
            max_steps=6,
            learning_rate=3e-3,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        optimizer = AdamW, transformers.Trainer.get_optimizer_cls_and_kwargs(settings)[1]
        options = {"optimizer_cls_and_kwargs": optimizer} if is_ours else {}
        trainer = transformers.Trainer(model, settings, train_dataset=examples, **options)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    with recorded(events.Launched) as launches:
        ours = losses(patch(build("llama")), is_ours=True)
    assert {problem.dtype for problem in attention_problems(launches)} == {"bfloat16"}
    assert ours == pytest.approx(losses(build("llama"), is_ours=False), rel=0.01)
    assert ours[-1] < 0.9 * ours[0]


def test_a_callers_mask_of_integers_is_not_taken_for_spans():
    with pytest.raises(TypeError, match=r"attn_mask must have dtype.*int32"):
        patch(build("llama"))(TOKENS, attention_mask=torch.ones(2, 1, 50, 50).tril().int())


@pytest.mark.parametrize("nested", [False, True])
def test_a_rule_that_adds_distant_keys_keeps_its_dense_mask(nested):
    masks = transformers.masking_utils
    rule = masks.or_masks(masks.causal_mask_function, lambda batch, head, query, key: key == 40)
    rule = masks.and_masks(rule, masks.sliding_window_overlay(9)) if nested else rule
    sizes = {"batch_size": 1, "q_length": 50, "cache_position": POSITIONS, "kv_length": 50}
    options = {"mask_function": rule, "allow_is_causal_skip": False, "config": build("llama").config, **sizes}
    ours, stock = (transformers.AttentionMaskInterface()[name](**options) for name in ("hpex_hidet", "sdpa"))
    assert torch.equal(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize(("is_autocast", "tolerance"), [(False, 1e-4), (True, 0.02)], ids=["float32", "autocast"])
def test_200_steps_of_fine_tuning_follow_the_stock_models_loss(is_autocast, tolerance):
    def losses(model):
        optimizer, generator = torch.optim.AdamW(model.parameters(), 1e-3), torch.Generator().manual_seed(0)
        for _ in range(200):
            # Each token is the last one plus 1, 2 or 3, so the loss can fall from log(64) to log(3).
            tokens = torch.randint(1, 4, (8, 32), generator=generator).cumsum(1) % 64
            with torch.autocast("cpu", enabled=is_autocast):
                loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    stock = build("llama", tie_word_embeddings=True).train()
    ours, theirs = list(losses(patch(copy.deepcopy(stock)))), list(losses(stock))
    assert ours == pytest.approx(theirs, rel=tolerance)
    assert ours[-1] < 0.4 * ours[0]


def test_large_activations_have_only_zeros_beyond_their_end():
    model, tokens = patch(build("llama")), torch.ones(128, 40, dtype=torch.long)
    for _ in range(2):
        logits = model(tokens).logits
    whole = torch.empty(0).set_(logits.untyped_storage())
    assert logits.is_contiguous() and len(whole) > logits.numel() and not whole[logits.numel() :].any()
    torch.testing.assert_close(logits, build("llama")(tokens).logits)


@pytest.mark.slow
def test_a_step_of_2000_tokens_adds_half_the_stock_models_memory():
    def added(prepare):
        result = run_python(f"""
            import ctypes, re, torch
            from pathlib import Path
            from hpex_hidet._cases.models import SMALL, model_and_tokens
            from hpex_hidet.integrations.transformers import patch

            def mebibytes(name):
                return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) >> 10

            model, tokens = model_and_tokens(SMALL, torch.float32, torch.device("cpu"), 2000)
            model = {prepare}(model).train()
            model(tokens[:, :64], labels=tokens[:, :64], use_cache=False).loss.backward()
            model.zero_grad()
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
            before = mebibytes("VmRSS")
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            print(mebibytes("VmHWM") - before)
        """)
        return int(result.stdout)

    ours, stock = added("patch"), added("")
    print(f"A step adds {ours} MiB patched, and {stock} MiB stock")
    assert ours <= stock / 2
