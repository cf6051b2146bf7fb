"""What Gaudi's FP8 operators accept, and torch's own where a Gaudi gives another result."""

import pytest
import torch

from helpers import run_python
from hpex_hidet._ops.fp8_cast.reference import to_fp8

E4M3, E5M2 = FP8 = torch.float8_e4m3fn, torch.float8_e5m2
H, Q = torch.ops.hpu, torch.ops.quantized_decomposed
each_format = pytest.mark.parametrize("dtype", FP8, ids=str)


def on_card(values, dtype=torch.float32):
    return torch.tensor(values, device="hpu").to(dtype)


def ones(*shape, dtype=E4M3):
    return torch.ones(shape, device="hpu").to(dtype)


def described(tensor):
    assert tensor.device.type == "hpu"
    return tensor.dtype, tensor.float().unique().tolist()


@each_format
def test_scaled_mm_multiplies_an_fp8_result_by_its_scale(dtype):
    a, one, half = ones(16, 16), on_card(1.0), on_card(0.5)
    assert described(torch._scaled_mm(a, a.T, one, one, scale_result=half, out_dtype=dtype)) == (dtype, [8])
    assert described(torch._scaled_mm(a, a.T, one, one, None, half)) == (E4M3, [8])
    assert described(torch._scaled_mm(a, a.T, one, one, None, on_card(1e6), dtype))[1] == [torch.finfo(dtype).max]

    out, bias = ones(0, dtype=dtype), ones(16, dtype=torch.bfloat16) * 4
    assert torch._scaled_mm(a, a.T, half, half, bias, half, dtype, out=out) is out
    assert out.shape == (16, 16) and described(out) == (dtype, [4])


def test_scaled_mm_leaves_a_wider_result_alone():
    a, one = ones(16, 16), on_card(1.0)
    assert described(torch._scaled_mm(a, a.T, one, one, None, one / 2, torch.bfloat16)) == (torch.bfloat16, [16])
    with pytest.raises(RuntimeError, match="scale_result must be a float32 tensor of one element"):
        torch._scaled_mm(a, a.T, one, one, None, on_card([1.0, 2.0]))


def quantization_arguments(form, scale, zero_point, zeros_dtype, dtype):
    """The overload's arguments after the input, which is 2 x 2."""
    low, high = -224, 224
    if form == "per_tensor.default":
        return scale, zero_point, low, high, dtype
    shape = {"per_channel": [2], "per_token": [2, 1], "per_channel_group": [2, 1]}.get(form.partition(".")[0], [])
    tensors = torch.full(shape, scale, device="hpu"), torch.full(shape, zero_point, device="hpu").to(zeros_dtype)
    bounds = (on_card(low, torch.int32), on_card(high, torch.int32)) if form.endswith("2") else (low, high)
    return *tensors, *[-1] * (form == "per_channel.default"), *bounds, dtype, *[2] * ("group" in form)


@each_format
@pytest.mark.parametrize("zeros_dtype", [torch.int64, torch.float32, E4M3], ids=str)
def test_quantizing_rounds_to_fp8_and_not_to_integers(dtype, zeros_dtype):
    forms = "per_tensor.default per_tensor.tensor per_tensor.tensor2 per_channel.default per_token.default"
    x = on_card([[1.5, 0.3], [-1e6, 40]])
    for form in [*forms.split(), "per_channel_group.default"]:
        name, overload = form.split(".")
        quantize, dequantize = (getattr(getattr(Q, f"{way}quantize_{name}"), overload) for way in ("", "de"))
        for scale, zero_point in [(1.0, 0), (0.25, 3)]:
            arguments = quantization_arguments(form, scale, zero_point, zeros_dtype, dtype)
            codes, expected = quantize(x, *arguments), to_fp8((x / scale + zero_point).clamp(-224, 224), dtype)
            assert (codes.dtype, codes.tolist()) == (dtype, expected.tolist())
            values = dequantize(codes, *arguments, *[torch.float32] * (name in ("per_token", "per_channel_group")))
            assert (values.dtype, values.tolist()) == (torch.float32, ((codes.float() - zero_point) * scale).tolist())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_channel_has_its_scale_and_integers_are_torchs(mode):
    with mode():
        x, scales, zeros = on_card([[1.5, 1.5]] * 3), on_card([1.0, 2.0]), on_card([0, 0], torch.int64)
        codes = Q.quantize_per_channel(x, scales, zeros, 1, -240, 240, E4M3)
        assert codes.tolist() == [[1.5, 0.75]] * 3
        back = Q.dequantize_per_channel(codes, scales, None, 1, -240, 240, E4M3, out_dtype=torch.bfloat16)
        assert described(back) == (torch.bfloat16, [1.5])
        assert Q.quantize_per_channel(x, scales, zeros, 1, -128, 127, torch.int8).tolist() == [[2, 1]] * 3
        with pytest.raises(ValueError, match="scales must have 3 elements"):
            Q.quantize_per_channel(x, scales, zeros, 0, -240, 240, E4M3)


@pytest.mark.slow
def test_quantizing_when_torchs_library_came_first_and_compiled(monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    run_python("""
        import torch, torch.ao.quantization.fx._decomposed, habana_frameworks.torch

        def quantize(x):
            return torch.ops.quantized_decomposed.quantize_per_tensor(x, 1.0, 0, -240, 240, torch.float8_e4m3fn)

        for function in (quantize, torch.compile(quantize, backend="hpu_backend")):
            assert function(torch.tensor([1.5], device="hpu")).item() == 1.5
    """)


def test_numbers_are_scales():
    image, window, a = ones(1, 4, 2, 2), ones(3, 4, 2, 2), ones(16, 16)
    for scales in [(0.5, 3), (on_card(0.5), 3.0), ([0.5], [3.0]), (None, 1.5), (1.5, None)]:
        assert described(H.conv2d_fp8(image, window, None, 1, 0, 1, 1, None, *scales)) == (torch.bfloat16, [24])
    assert described(H.conv2d_fp8(image, window, scale_weight=0.5))[1] == [8]

    out = ones(16, 16, dtype=torch.float32)
    assert described(H.fp8_gemm(a, False, a, True, None, torch.float32, 0.5, 3.0, None, False, out))[1] == [24]
    assert described(H.cast_to_fp8(out, 0.5, False, a, on_card([]))[0])[1] == [12]
    assert [described(codes) for codes in H.cast_to_fp8_hybrid(out, 0.5, 2.0)[:2]] == [(E5M2, [12]), (E4M3, [48])]


@pytest.mark.slow
def test_numbers_are_scales_in_attentions_backward():
    torch.manual_seed(0)
    grad, q, k, v, P = torch.rand(5, 1, 2, 16, 16, device="hpu").to(E4M3)
    numbers = [0.5, 2.0, 0.25, 0.125, 4.0, None, 1.0, 8.0]
    results = [
        H.fp8_sdpa_bwd(grad, q, k, v, P, None, False, 0.0, 0.25, *scales, True, q)
        for scales in (numbers, [number and on_card(number) for number in numbers])
    ]
    assert all(map(torch.equal, *results)) and all(result.any() for result in results[0])


@each_format
def test_fp8_probabilities(dtype):
    x, bounds = torch.randn(2, 5, 5, generator=torch.Generator().manual_seed(0)).to("hpu"), on_card([1, 4], torch.int32)

    def softmax(x, out_dtype):
        return H.scaled_masked_triangular_softmax(x, bounds, 0.5, 2, True, 0, out_dtype)

    for input, asked_for in [(x, dtype), (x.to(dtype), None)]:
        y = softmax(input, asked_for)
        assert (y.dtype, y.tolist()) == (dtype, to_fp8(softmax(input.float(), None), dtype).tolist())


def test_fp8_results_of_products_and_4_bit_weights():
    a, packed = ones(16, 16), on_card([[0x33333333]], torch.int32)
    assert described(H.fp8_gemm_v2(a, False, a, True, None, E4M3, 100.0, 1.0)) == (E4M3, [448])
    assert described(H.conv2d_fp8(ones(1, 4, 2, 2), ones(3, 4, 2, 2), out_dtype=E5M2)) == (E5M2, [16])
    assert described(H.convert_from_int4(packed, ones(1, 8) * 0.5, ones(1, 8), E4M3)) == (E4M3, [1])
