"""The emulator's calls for the instructions of sm_90a."""

import re

from hpex_hidet._runtime.lowering.ptx_models import Operands, addresses, array, models


def _calls(opcode: str, call: str) -> None:
    """For an instruction whose operands are single registers, which `call` names as {0}, {1} and so on."""
    models(opcode)(lambda match, operands: call.format(*(operand for (operand,) in operands)) + ";")


_calls(r"selp\.u32", "{0} = {3} ? {1} : {2}")
_calls(r"rcp\.approx\.ftz\.f32", "{0} = 1.0f / {1}")
_calls(r"elect\.sync", "{0} = simt::ballot({1}, true) && simt::lane() == 0")
_calls(r"setmaxnreg\.inc\.sync\.aligned\.u32", "simt::set_registers({0}, true)")
_calls(r"setmaxnreg\.dec\.sync\.aligned\.u32", "simt::set_registers({0}, false)")
_calls(r"bar\.sync", "simt::named_barrier({0}, {1}, true)")
_calls(r"bar\.arrive", "simt::named_barrier({0}, {1}, false)")
_calls(r"fence\.proxy\.async\.shared::cta", "simt::proxy_fence()")

_calls(r"mbarrier\.init\.shared::cta\.b64", "simt::mbarrier_init({0}, {1})")
_calls(r"mbarrier\.arrive\.shared::cta\.b64", "simt::mbarrier_update({1}, 1, 0)")
_calls(r"mbarrier\.arrive\.expect_tx\.shared::cta\.b64", "simt::mbarrier_update({1}, 1, {2})")
_calls(r"mbarrier\.try_wait\.parity\.shared::cta\.b64", "{0} = simt::mbarrier_wait({1}, {2})")

_LOAD = r"shared::cluster\.global\.mbarrier::complete_tx::bytes"
_calls(rf"cp\.async\.bulk\.{_LOAD}", "simt::load_run({0}, {1}, {2}, {3})")
_calls(r"cp\.reduce\.async\.bulk\.global\.shared::cta\.bulk_group\.add\.f32", "simt::add_run({0}, {1}, {2})")
_calls(r"cp\.async\.bulk\.commit_group", "simt::commit_stores()")
_calls(r"cp\.async\.bulk\.wait_group\.read", "simt::wait_for_stores({0})")
_calls(r"prefetch\.tensormap", "")

_calls(r"wgmma\.fence\.sync\.aligned", "simt::wgmma_fence()")
_calls(r"wgmma\.commit_group\.sync\.aligned", "simt::wgmma_commit()")
_calls(r"wgmma\.wait_group\.sync\.aligned", "simt::wgmma_wait({0})")


@models(rf"cp\.async\.bulk\.tensor\.([1-5])d\.{_LOAD}")
def _load_box(match: re.Match[str], operands: Operands) -> str:
    (target,), (tensor_map,), corner, (barrier,) = operands
    return array("int", "c_", corner) + f"simt::load_box({target}, {tensor_map}, {match[1]}, c_, {barrier});"


@models(r"cp\.async\.bulk\.tensor\.([1-5])d\.global\.shared::cta\.bulk_group")
def _store_box(match: re.Match[str], operands: Operands) -> str:
    (tensor_map,), corner, (source,) = operands
    return array("int", "c_", corner) + f"simt::store_box({tensor_map}, {match[1]}, c_, {source});"


@models(r"stmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16")
def _store_matrices(match: re.Match[str], operands: Operands) -> str:
    (row,), words = operands
    return array("uint32_t", "w_", words) + f"simt::store_matrices({int(bool(match[1]))}, {row}, w_);"


@models(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(16)\.f32\.(f16|bf16)\.(\3)")
@models(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(32)\.f32\.(e4m3|e5m2)\.(e4m3|e5m2)")
def _multiply(match: re.Match[str], operands: Operands) -> str:
    d, a, (b,), (adds,), a_sign, b_sign, *transposes = operands
    if not a_sign == b_sign == ["1"]:
        raise NotImplementedError("the emulator has no model of a negated operand")
    is_held = len(a) == 4
    a_transposed, b_transposed = ["0", "0", *(flag for (flag,) in transposes)][-2:]
    arrays = array("float *", "d_", addresses(d)) + (array("uint32_t *", "a_", addresses(a)) if is_held else "")
    shape = f"{match[1]}, {match[2]}, simt::{match[3]}, simt::{match[4]}, {adds}, {a_transposed}, {b_transposed}"
    return f"{arrays}simt::wgmma({{{shape}, d_, {'a_, 0' if is_held else f'nullptr, {a[0]}'}, {b}}});"
