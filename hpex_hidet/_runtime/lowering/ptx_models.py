"""The emulator's call for each PTX instruction that sm_80 or sm_89 has."""

import re
from collections.abc import Callable, Sequence

Operands = list[list[str]]
"""C++ expressions. An operand such as `{%0, %1}` has several."""
Model = Callable[[re.Match[str], Operands], str]

MODELS: dict[str, Model] = {}


def models(opcode: str) -> Callable[[Model], Model]:
    return lambda model: MODELS.setdefault(opcode, model)


def array(kind: str, name: str, items: Sequence[str]) -> str:
    return f"{kind} {name}[] = {{{', '.join(items)}}};"


def addresses(registers: Sequence[str]) -> list[str]:
    return [f"&{register}" for register in registers]


@models(r"cvt\.f32\.(f16|bf16)")
def _widen(match: re.Match[str], operands: Operands) -> str:
    (result,), (bits,) = operands
    return f"{result} = simt::decode(simt::{match[1]}, {bits});"


@models(r"cvt\.rn\.(f16|bf16)x2\.f32")
def _pack(match: re.Match[str], operands: Operands) -> str:
    (result,), (high,), (low,) = operands
    return f"{result} = simt::encode(simt::{match[1]}, {high}) << 16 | simt::encode(simt::{match[1]}, {low});"


@models(r"cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32")
def _pack_fp8(match: re.Match[str], operands: Operands) -> str:
    (result,), (high,), (low,) = operands
    return f"{result} = simt::encode(simt::{match[1]}, {high}) << 8 | simt::encode(simt::{match[1]}, {low});"


@models(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def _widen_fp8(match: re.Match[str], operands: Operands) -> str:
    (result,), (codes,) = operands
    high, low = (f"simt::decode(simt::{match[1]}, {codes} >> {shift})" for shift in (8, 0))
    return f"{result} = simt::encode(simt::f16, {high}) << 16 | simt::encode(simt::f16, {low});"


@models(r"mul\.rn\.f16x2")
def _multiply_halves(match: re.Match[str], operands: Operands) -> str:
    (result,), (a,), (b,) = operands
    high, low = (f"simt::decode(simt::f16, {a} >> {n}) * simt::decode(simt::f16, {b} >> {n})" for n in (16, 0))
    return f"{result} = simt::encode(simt::f16, {high}) << 16 | simt::encode(simt::f16, {low});"


@models(r"mov\.b32")
def _unpack_halves(match: re.Match[str], operands: Operands) -> str:
    (low, high), (word,) = operands
    return f"{low} = {word} & 0xffff; {high} = {word} >> 16;"


@models(r"ex2\.approx\.ftz\.f32")
def _exp2(match: re.Match[str], operands: Operands) -> str:
    (result,), (x,) = operands
    return f"{result} = {x} < -126.0f ? 0.0f : __builtin_exp2f({x});"


@models(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16")
def _load_matrix(match: re.Match[str], operands: Operands) -> str:
    registers, (row,) = operands
    call = f"simt::load_matrix({match[1]}, {int(bool(match[2]))}, {row}, d_);"
    return array("uint32_t *", "d_", addresses(registers)) + call


@models(r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.(f16|bf16|tf32)\.(\2)\.f32")
@models(r"mma\.sync\.aligned\.m16n8k(32)\.row\.col\.f32\.(e4m3|e5m2)\.(e4m3|e5m2)\.f32")
def _multiply(match: re.Match[str], operands: Operands) -> str:
    d, a, b, c = operands
    arrays = [("float *", "d_", addresses(d)), ("uint32_t", "a_", a), ("uint32_t", "b_", b), ("float", "c_", c)]
    call = f"simt::mma({{{match[1]}, simt::{match[2]}, simt::{match[3]}, SHORT_FP8_SUMS, d_, a_, b_, c_}});"
    return "".join(array(*parts) for parts in arrays) + call


@models(r"red\.global\.add(\.v4)?\.f32")
def _add_to_global(match: re.Match[str], operands: Operands) -> str:
    (target,), terms = operands
    return array("float", "t_", terms) + f"simt::add_to_global({target}, t_, {len(terms)});"


@models(r"cp\.async\.c[ag]\.shared\.global(\.L2::\d+B)?")
def _copy_async(match: re.Match[str], operands: Operands) -> str:
    (target,), (source,), (size,) = operands[:3]
    return f"simt::copy_async({target}, {source}, {size}, {operands[-1][0]});"


@models(r"cp\.async\.commit_group")
def _commit_copies(match: re.Match[str], operands: Operands) -> str:
    return "simt::commit_copies();"


@models(r"cp\.async\.wait_group")
def _wait_for_copies(match: re.Match[str], operands: Operands) -> str:
    return f"simt::wait_for_copies({operands[0][0]});"
