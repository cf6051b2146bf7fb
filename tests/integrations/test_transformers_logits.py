"""With labels the loss is fused, and the logits are still there for whoever reads them."""

import copy
import io

import pytest
import torch
from accelerate.utils import convert_to_fp32

import launchers
from families import TOKENS, VOCABULARY, AtenCalls, patched_copy, tiny
from helpers import recorded
from hpex_hidet._runtime import events
from places import SUPPORT


@pytest.fixture(params=["llama", "granite"])
def models(request):
    """Patched and stock. Granite scales its logits."""
    stock = tiny(request.param, "sdpa", **({"logits_scaling": 4.0} if request.param == "granite" else {}))
    return patched_copy(stock), stock


def assert_alike(models, run):
    torch.testing.assert_close(*(run(model) for model in models), rtol=1e-4, atol=1e-5)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_they_are_not_computed_for_questions_about_their_shape(models):
    output = convert_to_fp32(models[0](TOKENS, labels=TOKENS, use_cache=False))
    with recorded(events.Launched) as launches, AtenCalls() as aten:
        logits = output.logits
        assert torch.is_tensor(logits) and logits.shape == (2, 40, VOCABULARY) and logits.requires_grad
        assert (logits.dtype, logits.device, len(logits)) == (torch.float32, TOKENS.device, 2)
    assert not launches and not aten.calls


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def changed_in_place(logits):
    twice, view = logits * 2, logits[:, 1:]
    logits.add_(1)
    return torch.cat([twice, view, logits], 1)


def changed_through_a_view(logits):
    logits[:, :-1].div_(2)
    return logits


def compiled(logits):
    torch.compiler.reset()
    return torch.compile(lambda x: (x[:, 1:] / 2).log_softmax(-1), backend="aot_eager")(logits)


READS = {
    "argmax": lambda logits: logits[..., :-1, :].contiguous().argmax(-1).float(),
    "entropy": lambda logits: (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1),
    "numpy": lambda logits: torch.tensor(logits.detach().cpu().numpy()),
    "list": lambda logits: torch.tensor(logits.tolist()),
    "cat": lambda logits: torch.cat([logits, logits[:, :2] / 2], 1),
    "some classes": lambda logits: logits[..., :5].tanh(),
    "another loss": lambda logits: torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), TOKENS.flatten(), reduction="none"
    ),
    "smoothed": lambda logits: torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), TOKENS.flatten(), label_smoothing=0.1
    ),
    "a Function": Doubled.apply,
    "TorchScript": lambda logits: torch.jit.CompilationUnit("def f(x):\n  return x.sin()\n").f(logits),
    "saved": saved_and_loaded,
    "in place": changed_in_place,
    "through a view": changed_through_a_view,
    "compiled": compiled,
}


@pytest.mark.parametrize("read", READS)
def test_any_use_gets_the_stock_values_and_gradients(models, read):
    def run(model):
        output = model(TOKENS, labels=TOKENS)
        found = READS[read](output.logits)
        (output.loss + found.square().mean() / 100).backward()
        return found.detach(), gradients(model)

    assert_alike(models, run)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_they_are_those_of_their_own_call_after_the_weights_have_changed(models, mode):
    def run(model):
        with mode():
            output = model(TOKENS, labels=TOKENS)
        (output.loss if output.loss.requires_grad else model(TOKENS, labels=TOKENS).loss).backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad
        return output.logits.detach(), output.loss.detach()

    assert_alike(models, run)


def test_they_outlast_a_training_in_which_they_had_no_part(models):
    def run(model):
        before = model(TOKENS, labels=TOKENS)
        model(TOKENS).logits.square().mean().backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad
        torch.optim.SGD(model.parameters(), 0.1).step()
        return torch.nn.functional.cross_entropy(before.logits.flatten(0, 1), TOKENS.flatten()).detach()

    assert_alike(models, run)
    assert not models[0].lm_head.weight._backward_hooks


def test_they_outlast_a_change_of_the_models_dtype(models):
    def run(model):
        output = model(TOKENS, labels=TOKENS)
        model.bfloat16()
        return output.logits.detach()

    assert_alike(models, run)


def test_they_outlast_a_change_to_the_hidden_states_in_inference_mode(models):
    @torch.inference_mode()
    def run(model):
        output = model(TOKENS, labels=TOKENS, output_hidden_states=True)
        output.hidden_states[-1].mul_(2)
        return output.logits.clone()

    assert_alike(models, run)


def test_a_loss_of_logits_that_have_no_gradient_has_none(models):
    with torch.no_grad():
        logits = models[0](TOKENS, labels=TOKENS).logits
    assert not torch.nn.functional.cross_entropy(logits.view(-1, VOCABULARY), TOKENS.flatten()).requires_grad


def test_what_cannot_be_had_from_them_is_not_given_in_silence(models):
    model = models[0].requires_grad_(False)
    weight = model.lm_head.weight.requires_grad_()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.from_dlpack(torch.utils.dlpack.to_dlpack(model(TOKENS, labels=TOKENS).logits)).sum()
    with pytest.warns(UserWarning, match="adds nothing to `logits.grad`"):
        model(TOKENS, labels=TOKENS).logits.retain_grad()
    (grad,) = torch.autograd.grad(model(TOKENS, labels=TOKENS).logits.square().mean(), weight, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        (grad + weight).sum().backward()


@pytest.mark.parametrize(
    "index", [(), (..., slice(64)), (slice(None), slice(None), slice(64), ...), (slice(2), ...)], ids=str
)
def test_a_loss_function_may_leave_classes_out(models, index):
    def run(model):
        model.loss_function = lambda logits, labels, **others: torch.nn.functional.cross_entropy(
            logits[index].flatten(0, 1), labels.flatten()
        )
        return model(TOKENS, labels=TOKENS).loss

    assert_alike(models, run)


def test_a_change_that_nothing_announced_is_an_error(models):
    output = models[0](TOKENS, labels=TOKENS)
    torch.nn.init.zeros_(models[0].lm_head.weight)
    with pytest.raises(RuntimeError, match="computed when first read"):
        output.logits.argmax()


@pytest.mark.parametrize(
    "options", [{"num_items_in_batch": torch.tensor(200)}, {"shift_labels": TOKENS}, {"return_dict": False}], ids=str
)
@pytest.mark.parametrize("has_hook", [False, True])
def test_the_options_of_the_loss(models, options, has_hook):
    def run(model):
        if has_hook:
            model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.flip(-1))
        loss, logits = model(TOKENS, None, None, None, None, TOKENS.where(TOKENS > 20, -100), **options)[:2]
        loss.backward()
        return loss, logits.detach(), gradients(model)

    assert_alike(models, run)


def test_a_loss_function_of_the_users_own_is_kept(models):
    def run(model):
        model.loss_function = lambda logits, labels, **others: logits.gather(-1, labels[..., None]).mean()
        return model(TOKENS, labels=TOKENS).loss

    assert_alike(models, run)


@pytest.mark.parametrize("is_autocast", [False, True])
def test_bfloat16_errs_no_more_than_in_the_stock_model(is_autocast):
    def run(model, is_exact=False):
        model = copy.deepcopy(model) if is_exact or is_autocast else copy.deepcopy(model).bfloat16()
        with torch.autocast("cpu", enabled=is_autocast and not is_exact):
            output = model(TOKENS, labels=TOKENS)
        output.loss.backward()
        return output.loss, output.logits, torch.cat([grad.flatten() for grad in gradients(model)])

    stock = tiny("llama", "sdpa")
    ours, theirs, exact = run(patched_copy(stock)), run(stock), run(stock, is_exact=True)
    assert [result.dtype for result in ours] == [result.dtype for result in theirs]
    assert ours[0].item() == pytest.approx(exact[0].item(), rel=2**-8)
    for found, stocks, right in list(zip(ours, theirs, exact, strict=True))[1:]:
        assert (found - right).norm() <= 2 * (stocks - right).norm()


def test_a_compiled_model_has_the_same_loss(models):
    def run(model):
        torch.compiler.reset()
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True) if model is models[0] else model
        (output := compiled(TOKENS, labels=TOKENS, use_cache=False)).loss.backward()
        return output.loss, output.logits, gradients(model)

    assert_alike(models, run)


@pytest.mark.slow
def test_two_ranks_train_as_the_stock_model_does():
    assert launchers.torchrun(SUPPORT / "patched_ranks.py").count("passed") == 2
