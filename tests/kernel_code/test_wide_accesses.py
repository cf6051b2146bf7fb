"""On aligned inputs, the memory-bound CUDA kernels move their bulk data 16 bytes a thread. Each exception is named.

The emulator counts the bytes that each width moves, and NVRTC's PTX shows that the compiler keeps the widths.
"""

import dataclasses
import importlib
import pkgutil
from collections import defaultdict

import pytest
import torch

import _hpex_kernels
from _hpex_kernels.kernel import Kernel
from _hpex_kernels.moe.problem import Sizes
from hpex_hidet._cases.case import DTYPES, labelled
from hpex_hidet._ops.activation import cases as activation
from hpex_hidet._ops.attention.cases import forward as attention
from hpex_hidet._ops.cross_entropy import cases as cross_entropy
from hpex_hidet._ops.cross_entropy.rescaling import rescaled
from hpex_hidet._ops.cross_entropy.rows import in_place_op
from hpex_hidet._ops.ctc import cases as ctc
from hpex_hidet._ops.embedding.cases import samples as embedding
from hpex_hidet._ops.embedding.cases.model import Model
from hpex_hidet._ops.fast_math import cases as fast_math
from hpex_hidet._ops.fp8_cast import cases as fp8_cast
from hpex_hidet._ops.fp8_gemm import cases as fp8_gemm
from hpex_hidet._ops.int4 import cases as int4
from hpex_hidet._ops.kv_cache import cases as kv_cache
from hpex_hidet._ops.layer_norm import cases as layer_norm
from hpex_hidet._ops.linear import cases as linear
from hpex_hidet._ops.masked_softmax import cases as masked_softmax
from hpex_hidet._ops.moe.cases import samples as moe
from hpex_hidet._ops.multi_tensor.cases import samples as optimizers
from hpex_hidet._ops.quantized_linear import cases as quantized_linear
from hpex_hidet._ops.rms_norm import cases as rms_norm
from hpex_hidet._ops.rope import cases as rope
from hpex_hidet._ops.softmax import cases as softmax
from hpex_hidet._ops.sparse.cases import samples as sparse
from hpex_hidet._runtime import plans
from watching import Watcher, compiled_widths, run_both_ways, watch

fp32, bf16, fp16 = DTYPES
e4m3 = torch.float8_e4m3fn
BULK = 1 / 8  # of a launch's largest tensor. Scales, ids and a norm's weight gradient are less
TAIL = 0.01  # of a tensor's traffic

NARROW_KERNELS = {
    "record_amaxes": "a few numbers a layer",
    "update_scales": "a few numbers a layer",
    "dropout_mask": "it reads nothing, and waits on its random bits",
    "segment_offsets": "a number a segment",
    "embedding_entries": "an entry for each index, where pooling moves a row",
    "embedding_sort": "it scatters single entries",
}
BOUND_BY_PRODUCTS = {"attention", "attention_backward", "moe_peaks"}
# These take any length, so their PTX has a second path for the last few elements.
WITH_A_TAIL = {"apply_rule", "fast_math", "check_indices", "permute_segments", "permute_segments_backward"}
WITH_A_TAIL |= {"expand_permute", "walk"}
WITH_A_TAIL |= {"cross_entropy"}  # a label's own logit is read singly

ROWS, PARAMETERS = (40, 512), [(64, 128), (16, 512)]
TABLES = Model(rows=(50, 30), widths=(128, 128))


def lookup(dtype, weighted):
    return TABLES.sample(f"lookup in {dtype}", embedding.with_long(TABLES, 3, 140), dtype, weighted=weighted)


def unmasked(case):
    return dataclasses.replace(case, label="FP8 softmax", arguments=lambda make: (*case.arguments(make)[:3], None))


def between_products(case):
    """The kernels of a linear layer's loss, but for its products."""

    def function(logits, target, weight):
        one = logits.new_ones(())
        in_place_op(logits, target, weight, one, -100, "sum", 0.0, 1.0, None)
        return [rescaled(logits, one, one + 1, like, True) for like in (logits, logits.bfloat16())]

    return dataclasses.replace(case, label="between products", function=function, gradients=())


QUICK = [
    rms_norm.sample(ROWS, bf16),
    softmax.sample(ROWS, bf16),
    rope.llama_sample((2, 19, 4, 64), bf16, indexed=True),
    optimizers.sample("FusedAdamW", fp32, PARAMETERS),
]
THOROUGH = [
    rms_norm.sample(ROWS, fp32),
    rms_norm.sample((17, 40000), fp16),
    layer_norm.sample(ROWS, bf16, residual=bf16),
    activation.sample("silu", "gate", ROWS, bf16),
    activation.sample("gelu", "halves", ROWS, fp32),
    activation.sample("silu", "halves", ROWS, bf16),
    softmax.sample(ROWS, fp32),
    softmax.sample((2, 70000), bf16),
    cross_entropy.sample((5, 20000), bf16),
    cross_entropy.sample((5, 4104), fp32, soft=True, softcap=3.0),
    between_products(cross_entropy.sample((5, 2504), fp32)),
    *[
        labelled(masked_softmax.SAMPLES, "masked [2, 3, 7, 200] bf16"),
        labelled(masked_softmax.SAMPLES, "padded triangular [3, 45, 200] bf16"),
        labelled(masked_softmax.SAMPLES, "ragged [5, 7, 200] bf16"),
    ],
    *[labelled(rope.SAMPLES, "V2 [2, 19, 3, 64] fp32 with ids"), labelled(rope.SAMPLES, "pairwise")],
    rope.with_learned_tables(rope.llama_sample((2, 19, 4, 64), bf16, indexed=False)),
    *[
        labelled(kv_cache.SAMPLES, "kv_reorder_ [5, 4, 3, 150, 64] fp32"),
        labelled(kv_cache.SAMPLES, "kv_reorder [5, 4, 3, 150, 64] bf16"),
        labelled(kv_cache.SAMPLES, "in_place_interleave_ [24, 3, 70, 64] bf16"),
    ],
    fast_math.sample("exp", ROWS, bf16),
    fast_math.sample("rsqrt", ROWS, fp32),
    *(optimizers.sample(name, bf16, PARAMETERS) for name in ("FusedSGD", "FusedEMA")),
    *(optimizers.sample(name, fp32, PARAMETERS) for name in ("FusedClipNorm", "FusedEMA", "FusedAdagrad", "FusedLars")),
    unmasked(fp8_cast.softmax(ROWS, e4m3)),
    fp8_cast.total((3, 50, 64), 1, fp32),
    fp8_cast.total((3, 4, 64), 1, e4m3),
    fp8_cast.total((3, 512), 1, fp32),
    quantized_linear.sample([4], 512, 256, bf16, 8),
    sparse.features(37, 26, 32, fp32),
    sparse.bounds((3, 90), 20_000),
    sparse.expansion(300, 40_000),
    lookup(bf16, weighted=False),
    lookup(fp32, weighted=True),
]

# The exceptions, with the widths of the tensors that are moved in less than 16 bytes.
EXCEPTIONS = [
    # A thread has the same elements of each tensor: 16 bytes of the widest dtype. With 16 bytes of a narrower one, the
    # neighbouring threads' accesses to the widest would not be neighbours.
    (fp8_cast.to_fp8(ROWS, bf16, e4m3), {"fp8_cast.tensors": {8}}),
    (fp8_cast.hybrid((256, 256), bf16), {"fp8_cast.tensors": {8}}),
    (
        fp8_cast.fitted(ROWS, fp32),
        {f"{stage}.tensors{copy}": {8} for stage in ("cast_and_measure", "cast_again") for copy in ("", "_2")},
    ),
    (fp8_cast.from_fp8(ROWS, e4m3, bf16), {"fp8_cast.x": {8}}),
    (fp8_cast.softmax(ROWS, e4m3), {"softmax.x": {8}, "softmax.y": {8}}),
    (labelled(softmax.SAMPLES, "functional, bf16 to fp32"), {"softmax.x": {8}, "softmax_backward.dx": {8}}),
    (labelled(rope.SAMPLES, "V3, half rotated"), {"rope.x": {8}, "rope.y": {8}}),
    (int4.sample((256, 512), 128, bf16, "packed", signed=False), {"int4.packed": {4}}),
    # Sixteen bytes of codes belong to four outputs, whose scales take eight.
    (quantized_linear.sample([20], 512, 256, bf16, 4), {"quantized_linear.scales": {8}}),
    (optimizers.fp8_sample(fp32), {"apply_rule.*": {4, 16}}),
    (optimizers.sample("FusedAdamW", bf16, PARAMETERS), {"apply_rule.*": {8, 16}}),
    # A segment may start at any element, so only the stores are aligned.
    (
        sparse.permute((300,), 40_000, weights=fp32),
        {"permute_segments.indices": {8}, "permute_segments.weights": {4}, "permute_segments_backward.grad": {4}},
    ),
    # The forward pass picks only the labels' probabilities out of each frame.
    (labelled(ctc.SAMPLES, "many classes [24, 2, 2100], 16 labels, fp32, sum"), {"sweep_sequences.log_probs": {4}}),
]

# With few rows, reading one operand takes all the time. `cp.async` does it, whose widths only the PTX shows.
STREAMED = [
    (attention.sample(attention.Shape(1, 8, 2, 1, 1100, 128), bf16), ["attention_decode.k", "attention_decode.v"]),
    (fp8_gemm.sample((4, 1024, 256)), ["gemm.b"]),
    (linear.sample([4], 512, 256, bf16, trains=False), ["gemm.a", "gemm.b", "gemm.out"]),
    (
        moe.sample(Sizes(4, 2, 4, 256, 128), bf16),
        ["project_up.*", "project_down.*", "combine.products", "combine.y"],
    ),
    (
        moe.biased(Sizes(150, 2, 3, 136, 200), bf16),
        [
            *("project_up.projections", "back_through_down.gated", "back_through_up.products", "sum_for_tokens.dx"),
            *(f"back_through_gate.{name}" for name in ("projections", "d_projections", "gated", "sorted_x")),
            *("sum_for_biases.d_projections", "sum_outer_products.left", "sum_outer_products.right"),
        ],
    ),
]


def name_of(case):
    return f"{case.reference.__module__.rpartition('.')[2]}: {case.label}"


def slow(case, *rest):
    return pytest.param(case, *rest, id=name_of(case), marks=pytest.mark.slow)


def dotted(stage, parameter):
    return f"{stage.removeprefix('hidet_')}.{parameter}"


def counted_widths(watcher):
    """Of the bulk tensors."""
    return {
        dotted(*key): {width for width, moved in traffic.items() if moved > TAIL * traffic.total()}
        for key, traffic in watcher.traffic.items()
        if watcher.sizes[key] >= BULK * max(watcher.sizes.values())
    }


def widths_in_ptx(builds):
    widths = defaultdict(set)
    for build in builds:
        for key, found in compiled_widths(build, "sm_90").items():
            widths[dotted(*key)] |= found
    return widths


@pytest.mark.parametrize(
    ("case", "narrow"),
    [
        *(pytest.param(case, {}, id=name_of(case)) for case in QUICK),
        *(slow(case, {}) for case in THOROUGH),
        *(slow(*exception) for exception in EXCEPTIONS),
    ],
)
def test_bulk_data_moves_16_bytes_at_a_time(case, narrow):
    watcher = watch(case)
    counted, compiled = counted_widths(watcher), widths_in_ptx(watcher.builds)
    assert any(16 in widths for widths in counted.values())
    assert {name: widths for name, widths in counted.items() if widths != {16}} == narrow
    for name, widths in counted.items():
        has_a_tail = name.partition(".")[0] in WITH_A_TAIL
        assert widths <= compiled[name] if has_a_tail else widths == compiled[name], name


@pytest.mark.parametrize(("case", "operands"), [slow(*streamed) for streamed in STREAMED])
def test_decoding_streams_16_bytes_at_a_time(case, operands):
    with plans.override(host=plans.emulator("sm_90")):
        compiled = widths_in_ptx(run_both_ways(case))
    assert {name: compiled[name] for name in operands} == {name: {16} for name in operands}


@pytest.mark.slow
def test_both_counts_see_the_narrow_accesses_of_unaligned_rows():
    watcher = watch(rms_norm.sample((3, 1025), fp32))
    assert counted_widths(watcher)["rms_norm.x"] == widths_in_ptx(watcher.builds)["rms_norm.x"] == {4}


@pytest.mark.slow
def test_every_kernel_is_covered_or_has_a_reason():
    families = [module.name for module in pkgutil.iter_modules(_hpex_kernels.__path__) if module.ispkg]
    modules = [importlib.import_module(f"_hpex_kernels.{name}.schedule") for name in set(families) - {"lib", "probes"}]
    kernels = {value.name for module in modules for value in vars(module).values() if isinstance(value, Kernel)}
    with plans.override(host=plans.emulator("sm_90"), loader=Watcher()):
        cases = [*QUICK, *THOROUGH, *(case for case, _ in EXCEPTIONS + STREAMED)]
        covered = {build.kernel.name for case in cases for build in run_both_ways(case)}
    assert kernels - covered <= {*NARROW_KERNELS, *BOUND_BY_PRODUCTS} <= kernels
