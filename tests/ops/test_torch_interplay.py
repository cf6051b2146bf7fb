"""What every op owes to the rest of torch: its dispatcher, compiler, autograd, autocast and graphs."""

import threading

import pytest
import torch
from torch.autograd import forward_ad

from helpers import BACKENDS, quick_first, recorded, run_python
from hpex_hidet import functional, hpu, kernels, script
from hpex_hidet._cases.case import Inputs
from hpex_hidet._ops._core import catalog
from hpex_hidet._runtime import events
from hpex_hidet.kernels.Softmax import RaggedSoftmax
from hpex_hidet.normalization import FusedRMSNorm
from hpex_hidet.script import _launching

ops = torch.ops.hpex_hidet
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Each is a function of x, [2, 3, n, 64], and of a constant of the same shape.
CALLS = {
    "FusedRMSNorm": lambda x, c: FusedRMSNorm.apply(x, c[0, 0, 0], 1e-6),
    "FusedRMSNorm, all arguments": lambda x, c: FusedRMSNorm.apply(x, c[0, 0, 0], 1e-6, False, 1, True),
    "linear": lambda x, c: functional.linear(x, c[0, 0, :1].expand(64, 64).tril(), c[0, 1, 0]),
    "rms_norm": lambda x, c: functional.rms_norm(x, (64,), c[0, 0, 0]),
    "CustomSoftmax": lambda x, c: kernels.CustomSoftmax.apply(x, 0),
    "softmax": lambda x, c: functional.softmax(x, -1),
    "masked_softmax": lambda x, c: functional.masked_softmax(x, scale=0.5, mask=c[:, :1], is_causal=True),
    "RaggedSoftmax": lambda x, c: RaggedSoftmax.apply(x, -1, False, (c > 0).sum(-1)),
    "V1": lambda x, c: kernels.RotaryPosEmbeddingHelperV1.apply(x, c[:, :1], c[:, 1:2], 0),
    "V2": lambda x, c: kernels.RotaryPosEmbeddingHelperV2.apply(x, c[:1, :1], c[1:, :1], (c[:, 0, :, 0] > 0).long()),
    "V3": lambda x, c: kernels.RotaryPosEmbeddingHelperV3.apply(x, c[:, 0, 0].view(2, 32, 2)),
    "apply_rotary_pos_emb": lambda x, c: kernels.apply_rotary_pos_emb(x, c[:, :1], c[:, 1:2]),
    "rope_cache": lambda x, c: kernels.apply_rotary_pos_emb(x, c[:, 0, 0].view(2, 32, 2)),
    "FusedSDPA": lambda x, c: kernels.FusedSDPA.apply(x, c, -c, None, 0.0, True),
    "scaled_dot_product_attention": lambda x, c: functional.scaled_dot_product_attention(x, c, c, is_causal=True),
    "attention at rank 3": lambda x, c: functional.scaled_dot_product_attention(
        x[0], x[1], c[0], None, 0, True
    ).expand_as(x),
    "windowed and packed": lambda x, c: functional.scaled_dot_product_attention(
        x, x, c, is_causal=True, sliding_window=2, cu_seqlens=torch.tensor([0, 3])
    ),
    "valid_seq_len, probabilities": lambda x, c: kernels.FusedSDPA.apply(
        x, c, -c, None, 0.0, True, None, "None", None, torch.tensor([2, 4]), "left", True, True
    )[0],
}


def operands(make, tokens=5, dtype=torch.float32):
    return make.normal(2, 3, tokens, 64, dtype=dtype).requires_grad_(), make.normal(2, 3, tokens, 64, dtype=dtype)


@script.kernel
def _doubles(x, y):
    for index in script.parallel(x.shape):
        y[index] = 2 * x[index]


def _taped_launch(x):
    """The arguments of the op that stands for a bare kernel in a graph."""
    y = torch.zeros_like(x)
    with hpu.graph(hpu.HPUGraph()):
        _doubles(x, y)
    return [y], [x], len(_launching._taped_launches) - 1


# The emulator's ops have the same schemas and fakes.
@pytest.mark.parametrize(
    "backend", [pytest.param(b, marks=[pytest.mark.slow] * (b == "emulator")) for b in BACKENDS], indirect=True
)
def test_every_op_passes_opcheck(make):
    catalog.every_op()
    x, c = (tensor.detach() for tensor in operands(make))
    transposed = make.normal(2, 5, 3, 64).transpose(1, 2)
    attention = transposed, c, c, make.normal(5, 5), None, make.integers(1, below=99)
    out, statistics = ops.attention_with_statistics(*attention, True, 0.1, 0.5)
    scaled = c[0, 0, 0, :1], *[None] * 5, True, 0.1, 0.5, *[2.0] * 6
    fp8_qkv = [tensor.to(torch.float8_e4m3fn) for tensor in attention[:3]]
    fp8_attention = *fp8_qkv, *attention[3:], *scaled, torch.bfloat16
    ctc = x[0].transpose(0, 1), make.integers(3, 2, below=9) + 1, *torch.tensor([[5, 4, 5], [2, 1, 0]])
    picks, bags = (torch.tensor(values, device=make.device) for values in ([1, 1], [0, 2, 5]))
    jagged = picks, bags.diff(), make.integers(5, below=9), c[0, 0, :, 0]
    lookup = jagged[2], bags, torch.tensor([0]), torch.tensor([0, 16]), None
    beams, nibbles = (make.normal(2, 4, 2, 5, 8), picks, bags[1:], picks.byte()), make.integers(6, 8, below=999).int()
    experts = [*x[0]], [*c[1]]
    fp8_copies = torch.float8_e4m3fn, 1.0, True, True, False, torch.float8_e5m2, 2.0, False, False, True
    history, newest, progress = make.normal(5, 3).abs(), make.integers(5, below=3).int(), make.integers(2, below=3)
    routed = c[0, 0], make.integers(5, 2, below=3), c[0, 1, :, :2]
    mixture = *routed, *experts, [*x[1].mT], True, "gelu", 0, None, c[1, :, 0], False, 0.0, 0.0
    of_backward = False, 0.0, 0.0, [True] * (4 + 3 * len(x[1]))
    labels, loss = make.integers(2, 3, 5, below=64), (-100, "mean", 0.0, 1.0, None)
    one, row_statistics = c[0, 0, 0, 0], ops.cross_entropy(x, labels, None, *loss, torch.float32)[1]
    head = x[0, 0], c.view(30, 64), None, labels[0, 0] % 30, None, *loss, torch.float32, None, False
    packed = c[0].transpose(0, 1), x[0].transpose(0, 1), x[1].transpose(0, 1), bags.int(), bags.int(), None, None, None
    calls = [
        (ops.varlen_attention, (*packed, 3, 3, -1, 0, 0.1, None, 0)),
        (ops.varlen_attention_with_statistics, (*packed, 3, 3, 1, 1, 0.1, 2.0, 2)),
        (ops.rms_norm, (transposed, c[0, 0, 0], 1e-6, torch.float32)),
        (ops.rms_norm_backward, (c, x, c[0, 0, 0], 1e-6)),
        (ops.rms_norm_with_statistics, (transposed, c[0, 0, 0], 1e-6, torch.float32)),
        (ops.rms_norm_backward_from_statistics, (c, x, c[0, 0, 0], c[..., :1])),
        (ops.rms_norm_general, (transposed, c[0, 0, 0], None, 1e-6, torch.float32, 0.0)),
        (ops.rms_norm_general_with_residual, (transposed, c, c[0, 0, 0], None, 1e-6, torch.float32, 0.0)),
        (ops.rms_norm_general_backward, (c, None, x, c[0, 0, 0], None, 1e-6, 0.0)),
        (ops.layer_norm, (transposed, None, None, 1e-6, torch.float32, 0.0)),
        (ops.layer_norm_with_residual, (transposed, c, None, None, 1e-6, torch.float32, 0.0)),
        (ops.layer_norm_backward, (c, None, x, None, None, 1e-6, 0.0)),
        (ops.activation, (transposed, c, "relu", False)),
        (ops.activation_backward, (transposed, None, c[..., :32], "relu", True)),
        (ops.softmax, (transposed, torch.float32, False)),
        (ops.softmax_backward, (c, x, torch.float32)),
        (ops.masked_softmax, (transposed, c[:, :1], None, make.integers(5, 1, below=65), 0.5, True, torch.float32)),
        (ops.masked_softmax_with_statistics, (transposed, None, None, None, 0.5, True, torch.float32)),
        (ops.masked_softmax_backward, (c, x, make.integers(3, 1, 1, below=9), None, 0.5, False, torch.float32)),
        (ops.rope, (transposed, c[:, :1], c[:, 1:2], None, "halves", False, torch.float32)),
        (ops.rope, (x, c[0, 0], c[0, 1], make.integers(2, 1, 5, below=5), "halves", True, torch.float32)),
        (ops.rope_tables, (c, transposed, c[:, :1], None, "halves")),
        (ops.multi_tensor, ([x.clone()], [c], [None], [None], [None], ["sgd"], [1], [0.1, 0.2])),
        (ops.multi_tensor, ([], [x, transposed], [None], [None], [None], ["squares"], [2], [0.0])),
        (ops.attention, (*attention, True, 0.1, 0.5)),
        (ops.attention_with_statistics, (*attention, True, 0.1, 0.5)),
        (ops.attention_natural_tops, (statistics, torch.float32, False)),
        (ops.attention_probabilities, (transposed, c, None, None, True, 0.1)),
        (ops.attention_dropout_mask, (attention[-1], 2, 3, 5, 7, 0.5)),
        (ops.attention_backward, (*attention, out, statistics, x, True, 0.1, 0.5, True)),
        (ops.attention_extended, (*attention, c[0, :, 0, 0], True, 0.1, 0.5, 2.0)),
        (ops.attention_extended_with_statistics, (*attention, c[0, :, 0, 0], True, 0.1, 0.5, 2.0)),
        (ops.attention_extended_backward, (*attention, c[0, :, 0, 0], out, statistics, x, True, 0.1, 0.5, 2.0, True)),
        (ops.attention_fp8, fp8_attention),
        (ops.attention_fp8_measured, (*fp8_attention, True)),
        (ops.attention_fp8_backward, (*attention, out, statistics, x, *scaled)),
        (ops.attention_fp8_backward_with_scores, (*attention, out, statistics, x, *scaled)),
        (ops.seed, (c,)),
        (ops.lasting_seed, (c,)),
        (ops.ctc_loss, (*ctc, 0, "mean", False, torch.float32)),
        (ops.ctc_loss_backward, (*ctc, c[0, 0, :3, 0], 0, "none", True)),
        (ops.cross_entropy, (transposed, labels, c[0, 0, 0], *loss, torch.float32)),
        (ops.cross_entropy_backward, (x, labels, None, row_statistics, one, one, *loss, False)),
        (ops.cross_entropy_in_place, (x.clone(), labels, None, one, *loss)),
        (ops.rescale, (x.clone(), None, one, x[0, 0, 0, 0])),
        (ops.linear_cross_entropy, head),
        (ops.linear_cross_entropy_sums, (one, [True, True, False, False], *head)),
        (ops.permute_segments, (*jagged, None)),
        (ops.permute_segments, (*jagged, 6)),
        (ops.permute_segments_backward, (c[0, 0, 0, :6], *jagged[:2], 5)),
        (ops.expand_permute, (picks, bags, torch.arange(3, device=make.device) * 3, 6)),
        (ops.permute_features, (x[0], picks)),
        (ops.permute_features_backward, (x[0, :, :2], picks, 5)),
        (ops.bounds_check, (picks + 3, jagged[2].clone(), bags.clone(), picks[:1].clone(), 1)),
        (ops.embedding, (x.flatten(), None, *lookup, 16, False, torch.float32)),
        (ops.embedding_backward, (c[0, 0, :2, :16], None, *lookup, 160, False, torch.float32)),
        (ops.embedding_products, (c[0, 0, :2, :16], x.flatten(), *lookup, False)),
        (ops.kv_reorder, beams),
        (ops.kv_reorder_in_place, beams),
        (ops.kv_interleave, (make.normal(8, 2, 5, 8),)),
        (ops.fast_math, (transposed, "exp", torch.float32)),
        (ops.fast_math_backward, (transposed, c, "exp", torch.float32)),
        (
            ops.fp8_gemm,
            (x.to(torch.float8_e5m2), c.mT.to(torch.float8_e5m2), None, None, c[..., :5], None, 2.0, x.dtype),
        ),
        (ops.linear, (transposed, c[0, 0], c[0, 0, :, 0])),
        (ops.quantized_linear, (transposed, *functional.quantize_weight(c[0, 0], 4)[:2], c[0, 0, :, 0], 5)),
        (ops.product, (x, c[0, 0].T, None, torch.float32)),
        (ops.add_product, (make.normal(64, 64), x[0, 0].T, c[0, 0])),
        (ops.int4, (nibbles, c[0, 0, :2], nibbles[:2], False, torch.float32)),
        (ops.moe, mixture),
        (ops.moe_with_projections, mixture),
        (ops.moe_backward, (c[0, 1], *mixture[:3], make.normal(5, 2, 10), None, *mixture[3:9], *of_backward)),
        (ops.moe_peaks, (c[0, 0], *experts, True, "gelu")),
        (ops.fp8_cast, (transposed, c[0, 0, 0], None, attention[-1], True, *fp8_copies)),
        (ops.fp8_fitted_cast, (transposed, c[0, 0, 0, :1], None, None, False, 0)),
        (ops.fp8_cast_back, (x.to(fp8_copies[0]), None, 0.5, torch.float32)),
        (ops.softmax_fp8, (x.bfloat16(), None, c[0, 0, 0, :1], None, None, 0.5, 2.0, fp8_copies[0])),
        (ops.fp8_sum, (x.to(fp8_copies[0]), 2, torch.float32)),
        (ops.update_scales, (make.normal(2, 5), progress, history, newest, 2, 240.0, 57344.0, 0, 1, 1)),
        (ops.record_amaxes, (history, newest, progress, make.normal(2), 0, 4, 1)),
        (ops.launch_kernel, _taped_launch(x)),
    ]
    for op, arguments in calls:
        # The check of a schema looks for changed inputs with `allclose`, which torch lacks for FP8.
        has_fp8 = any(torch.is_tensor(x) and x.is_floating_point() and x.itemsize == 1 for x in arguments)
        tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        if op in (ops.seed, ops.lasting_seed):  # a traced call draws another
            tests.remove("test_aot_dispatch_dynamic")
        results = torch.library.opcheck(op.default, arguments, test_utils=tests if has_fp8 else ["test_schema", *tests])
        assert set(results.values()) == {"SUCCESS"}
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("hpex_hidet::")}
    assert registered == {op._qualified_op_name for op, _ in calls}


@pytest.mark.parametrize("name", quick_first(dict.fromkeys(["rms_norm", "softmax", "V2", "FusedSDPA", *CALLS]), 4))
def test_traces_as_one_graph_for_any_length(name):
    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True)
    for tokens in (5, 7):  # the second is traced with a symbolic length
        x, c = operands(make, tokens)
        traced, eager = compiled(x, c), CALLS[name](x, c)
        assert torch.equal(traced, eager)
        assert torch.equal(*(torch.autograd.grad(y, x, c)[0] for y in (traced, eager)))
    with torch.no_grad():
        assert torch.equal(compiled(x, c), eager)


@pytest.mark.filterwarnings("error:.*without an HPU graph")
@pytest.mark.parametrize("argument", ["valid_seq_len", "cu_seqlens"])
def test_an_hpu_graph_replays_attention_with_other_lengths(argument):
    def attend(x, lengths):
        if argument == "cu_seqlens":
            return functional.scaled_dot_product_attention(x, x, x, cu_seqlens=lengths)
        return kernels.FusedSDPA.apply(x, x, x, None, 0.0, True, None, "None", None, lengths)

    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    x, graphed = make.normal(2, 3, 5, 64), hpu.wrap_in_hpu_graph_func(attend)
    for lengths in torch.tensor([[2, 4], [1, 5], [3, 3]], device=make.device):
        assert torch.equal(graphed(x, lengths), attend(x, lengths))


def test_dropout_traces_and_backward_draws_the_same_mask():
    def dropped(x, c):
        return kernels.FusedSDPA.apply(c, -c, x, None, 0.5)

    x, c = operands(Inputs("cuda" if torch.cuda.is_available() else "cpu"))
    out = torch.compile(dropped, backend="aot_eager", fullgraph=True)(x, c)
    (dv,) = torch.autograd.grad(out, x, c)
    torch.testing.assert_close((dv * x).sum(), (out * c).sum(), atol=1e-3, rtol=1e-4)  # the output is linear in v


@pytest.mark.parametrize("name", CALLS)
def test_a_graph_break_beside_a_call(name):
    def layers(x, c):
        for _ in range(2):
            x = CALLS[name](x, c)
            torch._dynamo.graph_break()
        return x

    x, c = operands(Inputs("cpu"))
    torch.compiler.reset()
    traced, eager = torch.compile(layers, backend="aot_eager")(x, c), layers(x, c)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, c)[0] for y in (traced, eager)))


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, c):
        return self.function(x, c)


TRANSFORMS = {
    "vmap": lambda function, x, c: lambda x, c: torch.vmap(function, (0, None))(x[None], c)[0],
    "export": lambda function, x, c: torch.export.export(Wrapped(function), (x, c)).module(),
    "jit.trace": lambda function, x, c: torch.jit.trace(function, (x.detach(), c), check_trace=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["FusedRMSNorm", "softmax", "V2", "FusedSDPA", "scaled_dot_product_attention"])
def test_a_transformed_call_keeps_its_gradient(name, transform):
    x, c = operands(Inputs("cpu"))
    transformed = TRANSFORMS[transform](CALLS[name], x, c)
    torch.testing.assert_close(*(torch.autograd.grad(f(x, c) + x, x, c)[0] for f in (transformed, CALLS[name])))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", [*TRANSFORMS, "compile"])
@pytest.mark.parametrize("name", ["V1", "V2", "V3", "apply_rotary_pos_emb", "rope_cache", "masked_softmax"])
def test_a_transformed_call_keeps_the_gradient_of_its_tables_or_mask(name, transform):
    x, c = (tensor.requires_grad_() for tensor in operands(Inputs("cpu")))
    if transform == "compile":
        torch.compiler.reset()
        transformed = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True, dynamic=True)
    else:
        transformed = TRANSFORMS[transform](CALLS[name], x, c)
    if transform == "vmap" and name in ("V1", "V2", "V3"):  # torch refuses a Function of Gaudi's form
        with pytest.raises(RuntimeError, match="functorch transforms"):
            transformed(x, c)
        return
    torch.testing.assert_close(*(torch.autograd.grad(f(x, c), c, x)[0] for f in (transformed, CALLS[name])))


def test_a_subclass_always_gets_a_real_context():
    class Dirty(FusedRMSNorm):
        @staticmethod
        def forward(ctx, x, gamma):
            ctx.mark_dirty(x)
            return x.copy_(FusedRMSNorm.forward(ctx, x.clone(), gamma, 0.0))

    assert Dirty.apply(torch.full((64,), 2.0), torch.ones(64)).tolist() == [1.0] * 64


def test_inductor_compiles_around_the_ops():
    def layer(x, c):
        for name in ("FusedRMSNorm", "apply_rotary_pos_emb", "FusedSDPA", "CustomSoftmax"):
            x = CALLS[name](x, c) + 1
        return x

    x, c = operands(Inputs("cuda" if torch.cuda.is_available() else "cpu"))
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(layer, fullgraph=True)(x, c), layer(x, c))


@pytest.mark.parametrize("name", CALLS)
def test_a_second_derivative_raises(name):
    x, c = operands(Inputs("cpu"))
    (gradient,) = torch.autograd.grad(CALLS[name](x, c).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()


@pytest.mark.parametrize("name", CALLS)
def test_forward_mode_is_refused_not_ignored(name):
    x, c = operands(Inputs("cpu"))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        CALLS[name](forward_ad.make_dual(x.detach(), c), c)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("layout", ["expanded", "every other element"])
def test_backward_takes_any_gradient_layout(name, layout, make):
    x, c = operands(make)
    grad = make.normal().expand(x.shape) if layout == "expanded" else make.normal(2, 3, 5, 128)[..., ::2]
    strided, dense = (torch.autograd.grad(CALLS[name](x, c), x, g)[0] for g in (grad, grad.contiguous()))
    assert torch.equal(strided, dense)


@pytest.mark.parametrize("name", CALLS)
def test_inputs_are_left_alone_and_results_repeat(name, make):
    x, c = operands(make)
    before = x.clone(), c.clone()
    with torch.inference_mode():
        first = CALLS[name](x, c)
    assert torch.equal(first, CALLS[name](x, c))
    assert torch.equal(x, before[0]) and torch.equal(c, before[1])
    assert x._version == c._version == 0


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_shape_may_come_with_other_strides_or_alignment(name, make):
    x, c = (tensor.detach() for tensor in operands(make))
    expected = CALLS[name](x, c)
    transposed = x.transpose(1, 2).contiguous().transpose(1, 2)
    strided = x.repeat_interleave(2, -1)[..., ::2]
    for same_values in 2 * [x.clone(), transposed, strided, make.misaligned(*x.shape).copy_(x)]:
        torch.testing.assert_close(CALLS[name](same_values, c), expected)


@pytest.mark.parametrize("name", CALLS)
def test_meta_tensors_give_the_shape(name):
    result = CALLS[name](*operands(Inputs("meta")))
    assert (result.shape, result.device.type) == ((2, 3, 5, 64), "meta")


def test_threads_may_call_at_once(make):
    inputs = [operands(make) for _ in range(4)]
    expected, results = [CALLS["rms_norm"](*pair) for pair in inputs], {}

    def work(i):
        results[i] = all(torch.equal(CALLS["rms_norm"](*inputs[i]), expected[i]) for _ in range(20))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(4), True)


def test_autocast_gives_the_dtypes_of_torch(make):
    x, c = operands(make, dtype=torch.bfloat16)
    torch_functional = torch.nn.functional
    with torch.autocast(make.device.type, torch.bfloat16):
        assert functional.softmax(x, -1).dtype == torch_functional.softmax(x, -1).dtype
        assert functional.rms_norm(x, (64,), c[0, 0, 0]).dtype == torch_functional.rms_norm(x, (64,), c[0, 0, 0]).dtype
        mixed = functional.scaled_dot_product_attention(x.float(), c.float(), c, is_causal=True)
    assert torch.equal(mixed, functional.scaled_dot_product_attention(x, c, c, is_causal=True))


@pytest.mark.parametrize("name", CALLS)
def test_float64_raises_in_strict_mode(name):
    with pytest.raises(RuntimeError, match=r"no float64 kernels.*HPEX_HIDET_STRICT"):
        CALLS[name](*operands(Inputs("cpu"), dtype=torch.float64))


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
@pytest.mark.parametrize("name", CALLS)
def test_float64_falls_back_with_true_gradients(name, monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    x, c = operands(Inputs("cpu"), dtype=torch.float64)
    with recorded(events.FellBack) as fallbacks:
        assert torch.autograd.gradcheck(CALLS[name], (x, c), fast_mode=True)
    assert fallbacks


def test_a_cpu_without_avx2_falls_back_with_one_warning():
    code = """
        import torch, warnings
        from hpex_hidet.functional import softmax
        warnings.simplefilter("always")
        x = torch.randn(3, 8)
        assert all(torch.equal(softmax(x, -1), x.softmax(-1)) for _ in range(3))
    """
    result = run_python(code, ATEN_CPU_CAPABILITY="default", HPEX_HIDET_STRICT=0)
    assert result.stderr.count("runs softmax in plain PyTorch, as this CPU is not an x86-64 with AVX2") == 1


@needs_gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_captured_graph_replays_on_new_input(name):
    x, c = (tensor.detach() for tensor in operands(Inputs("cuda")))
    CALLS[name](x, c)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = CALLS[name](x, c)
    x.normal_()
    graph.replay()
    assert torch.equal(replayed, CALLS[name](x, c))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", CALLS)
def test_a_launch_goes_to_the_tensors_gpu(name):
    on_first, on_second = (CALLS[name](*operands(Inputs(f"cuda:{index}"))) for index in (0, 1))
    assert torch.equal(on_first.cpu(), on_second.cpu())
