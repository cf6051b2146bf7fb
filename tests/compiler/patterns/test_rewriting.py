"""What holds for every pattern: changes in place, gradient modes, unusual tensors, and torch's own features."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from helpers import quick_first
from hpex_hidet import compiler
from hpex_hidet.compiler import _choice
from rewriting import assert_agrees, normal, replaced_in, rewritten

WIDTH = 32


def scale_of(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)


def block(x, w):
    q = (x * scale_of(x) @ w).unflatten(-1, (2, -1)).transpose(1, 2)
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    y = (q @ q.mT / 64).masked_fill(future, -torch.inf).softmax(-1) @ q
    y = F.layer_norm(x + y.transpose(1, 2).reshape(x.shape), (WIDTH,))
    return F.silu(y) * y.cos()


IN_BLOCK = {"rms_norm": 1, "linear": 1, "written-out attention": 1, "layer_norm": 1, "residual": 1, "gate": 1}


def operands(batch=2, tokens=5, dtype=torch.float32):
    return normal(batch, tokens, WIDTH, dtype=dtype), normal(WIDTH, WIDTH, dtype=dtype)


def changes_its_input_midway(x):
    scale = scale_of(x := x.detach() + 1)
    x[0] = 5
    return x * scale


def changes_a_view_midway(x):
    row = (x := x.detach() + 1)[0]
    scale = scale_of(x)
    row.mul_(3)
    return x * scale


def scales_in_place(x):
    row = (x := x.detach() + 1)[0]
    x.mul_(scale_of(x))
    return row


def changes_a_step_through_a_view(x):
    squares = x.detach() ** 2
    squares[0].zero_()
    return x.detach() * torch.rsqrt(squares.mean(-1, keepdim=True) + 0.1)


def has_no_gradient_midway(x):
    with torch.no_grad():
        scale = scale_of(x)
    return x * scale


def rounds_midway(x):
    return x * scale_of(x).half()


@pytest.mark.parametrize(
    "norm",
    [
        changes_its_input_midway,
        changes_a_view_midway,
        scales_in_place,
        changes_a_step_through_a_view,
        has_no_gradient_midway,
        rounds_midway,
    ],
)
def test_a_norm_that_is_disturbed_is_left(norm):
    assert replaced_in(norm, normal(3, WIDTH)) == {}


_library = torch.library.Library("test_rewriting", "DEF")
_library.define("negate_(Tensor(a!) x) -> ()")
_library.impl("negate_", lambda x: x.data.__setitem__(..., -x), "CompositeExplicitAutograd")


@pytest.mark.parametrize("negate", [lambda x: x.data.neg_(), lambda x: torch.ops.test_rewriting.negate_(x)])
def test_a_change_that_no_version_shows_is_seen(negate):
    def norm(x):
        wide = (narrow := x.detach().bfloat16()).float()
        negate(narrow)
        return wide * scale_of(wide)

    assert replaced_in(norm, normal(3, WIDTH)) == {"rms_norm": 1}


def test_a_view_that_was_made_without_a_gradient_passes_none_on():
    def gate(x):
        with torch.no_grad():
            first = x[:, :WIDTH]
        return F.silu(first) * x[:, WIDTH:]

    assert replaced_in(gate, normal(3, 2 * WIDTH)) == {"gate": 1}


def test_a_slice_that_is_whole_in_the_first_call_is_still_a_slice():
    def gate(buffer, tokens):
        return F.silu(buffer[: len(tokens), :WIDTH]) * buffer[: len(tokens), WIDTH:]

    compiled, buffer = rewritten(gate), torch.randn(9, 2 * WIDTH)
    torch._dynamo.maybe_mark_dynamic(all_tokens := torch.ones(9), 0)
    for tokens in all_tokens, torch.ones(4):
        torch.testing.assert_close(compiled(buffer, tokens), gate(buffer, tokens))
    assert compiler.report().replaced == {"gate": 1}


@pytest.mark.parametrize("inner", quick_first(["aot_eager", "eager"]))
def test_what_our_ops_save_may_change_afterwards(inner):
    def changes(x):
        x = x * 2
        centred = x - x.mean(-1, keepdim=True)
        q = centred / (centred.square().mean(-1, keepdim=True) + 0.1).sqrt()
        y = (q @ q.mT / 16).softmax(-1) @ q
        y += 1
        x += y
        return x

    assert replaced_in(changes, normal(2, 5, 16), inner=inner) == {"layer_norm": 1, "written-out attention": 1}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(lambda: operands(dtype=torch.float64), "no float64 kernels"), (lambda: operands(batch=0), "no kernel takes")],
)
def test_what_no_kernel_serves_is_left_without_an_error(arguments, reason):
    assert replaced_in(block, *arguments()) == {}
    assert reason in str(compiler.report())


def test_a_result_that_changes_its_shape_in_place_is_left():
    assert replaced_in(lambda x, w: (x @ w).transpose_(0, 1).unsqueeze_(0).sin(), *operands()) == {}


def test_a_device_without_kernels_is_left():
    x, w = (tensor.to("meta") for tensor in operands())
    assert rewritten(lambda x, w: F.gelu(x @ w))(x, w).is_meta
    assert compiler.report().left == {"linear": 1, "activation": 1}


def test_a_family_that_the_user_gives_to_torch_is_left(monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_TORCH_OPS", "attention")
    assert replaced_in(block, *operands()).keys() == IN_BLOCK.keys() - {"written-out attention"}


def test_a_gpu_keeps_what_torch_does_faster(monkeypatch):
    monkeypatch.setattr(_choice.fallback, "device_for", lambda family, place: object())

    def ours():
        kinds = "linear", "rms_norm", "written-out attention"
        return [kind for kind in kinds if not _choice.reason_to_leave(kind, torch.device("cuda"), torch.bfloat16)]

    assert ours() == ["rms_norm", "written-out attention"]
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    monkeypatch.setattr(_choice, "WINS_ON_A_GPU", {"written-out attention"})
    assert ours() == ["written-out attention"]


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (3, {}, set()),
        (3, {"triton.cudagraphs": True}, {"rms_norm", "linear", "activation"}),
        (512, {}, {"activation"}),
        (4096, {}, {"rms_norm", "linear", "activation"}),
    ],
)
def test_a_call_that_is_too_small_to_gain_is_left_unless_it_is_replayed(rows, options, expected, monkeypatch):
    def layer(x, w):
        return F.gelu(x * scale_of(x) @ w)

    monkeypatch.delenv("HPEX_HIDET_STRICT")
    compiled, w = rewritten(layer, options=options), torch.randn(WIDTH, WIDTH) / 8
    torch._dynamo.mark_dynamic(first := torch.randn(rows, WIDTH), 0)
    for x in first, torch.randn(5, WIDTH), torch.randn(5000, WIDTH):  # one graph serves them all
        torch.testing.assert_close(compiled(x, w), layer(x, w))
    report = compiler.report()
    assert report.replaced == dict.fromkeys(expected, 1) and (report.replaced + report.left).total() == 3
    assert ("too small to gain" in str(report)) == (len(expected) < 3)


def test_a_recogniser_that_fails_costs_only_its_own_pattern(monkeypatch):
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    monkeypatch.setattr(_choice, "_LEAST_SIZES", {})
    monkeypatch.setattr("hpex_hidet.compiler._gates.half_of", lambda node: 1 / 0)
    with pytest.warns(UserWarning, match=r"leaves test_rewriting.py:\d+ to Inductor, as reading it raised"):
        assert replaced_in(block, *operands()).keys() == IN_BLOCK.keys() - {"gate"}


def test_a_gradient_inside_the_graph_keeps_its_own_gradient():
    def slope(x, w):
        return torch.func.grad(lambda x: F.gelu(x * scale_of(x) @ w).sum())(x)

    assert replaced_in(slope, *operands()) == {}


def test_a_subclass_is_left():
    from torch.testing._internal.two_tensor import TwoTensor

    x = torch.randn(3, WIDTH)
    torch.testing.assert_close(rewritten(lambda x: x * scale_of(x), "aot_eager")(TwoTensor(x, -x)).b, -x * scale_of(x))
    assert not compiler.report().replaced


def test_a_size_that_depends_on_data_is_left():
    def chosen(x):
        return (x := x[x[:, 0] > 0]) * scale_of(x)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert replaced_in(chosen, normal(9, WIDTH)) == {}


def test_new_sizes_need_no_new_graph():
    compiled = rewritten(block, "aot_eager", dynamic=True)
    for batch, tokens in (3, 5), (4, 16), (2, 32):
        assert_agrees(compiled, block, *operands(batch, tokens))
    assert compiler.report().replaced == IN_BLOCK


def test_a_scale_that_follows_a_dynamic_size_is_left():
    def attention(q):
        return (q @ q.mT / q.shape[1]).softmax(-1) @ q

    torch._dynamo.mark_dynamic(q := normal(2, 5, 16), 1)
    torch.testing.assert_close(rewritten(attention)(q), attention(q))
    assert "depends on a dynamic size" in str(compiler.report())


def test_a_float_that_changes_is_followed():
    def norm(x, eps):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)

    compiled = rewritten(norm, "aot_eager", dynamic=True)
    for eps in 0.1, 0.5, 2.0:
        assert_agrees(compiled, norm, normal(3, WIDTH), eps)
    assert compiler.report().replaced == {"rms_norm": 3}


def under_autocast(x, w):
    with torch.autocast("cpu"):
        return block(x, w)


@pytest.mark.slow
@pytest.mark.parametrize("function", [block, under_autocast])
def test_autocast_gives_the_same_dtypes(function):
    def with_loss(x, w):
        return (y := function(x, w)), F.cross_entropy(F.linear(y[0], w), torch.arange(5))

    found = replaced_in(with_loss, *operands(), autocast=True, inner="aot_eager")
    assert found.keys() >= IN_BLOCK.keys() - {"linear"} | {"linear_cross_entropy"}


def test_a_checkpointed_block_is_rewritten():
    def twice(x, w):
        return checkpoint(block, checkpoint(block, x, w, use_reentrant=False), w, use_reentrant=False)

    assert replaced_in(twice, *operands(), inner="aot_eager") == dict.fromkeys(IN_BLOCK, 2)


def test_inference_mode():
    with torch.inference_mode():
        x, w = torch.randn(2, 5, WIDTH), torch.randn(WIDTH, WIDTH)
        torch.testing.assert_close(rewritten(block, "aot_eager")(x, w), block(x, w), atol=1e-4, rtol=1e-4)
    assert compiler.report().replaced == IN_BLOCK


def test_the_report_names_the_line_and_can_be_cleared():
    replaced_in(block, *operands())
    line = block.__code__.co_firstlineno + 5
    assert ["gate", "1", f"test_rewriting.py:{line}", "replaced"] in map(str.split, str(compiler.report()).splitlines())
    assert compiler.report(clear=True).replaced == IN_BLOCK
    assert str(compiler.report()) == "The backend has recognised nothing."


def as_function(model, call):
    """With its parameters as further arguments."""
    names, parameters = zip(*model.named_parameters(), strict=True)

    def function(x, *values):
        bound = dict(zip(names, values, strict=True))
        return call(lambda *given, **named: torch.func.functional_call(model, bound, given, named), x)

    return function, parameters


@pytest.mark.parametrize("norm_first", quick_first([True, False], 0))
def test_torchs_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0.0, "gelu", batch_first=True, norm_first=norm_first)
    function, parameters = as_function(
        layer, lambda layer, x: layer(x, torch.ones(5, 5).bool().triu(1), is_causal=True)
    )
    found = replaced_in(function, normal(2, 5, WIDTH), *parameters)
    assert found == {"attention": 1, "layer_norm": 2, "residual": 2 - norm_first, "linear": 2, "activation": 1}
