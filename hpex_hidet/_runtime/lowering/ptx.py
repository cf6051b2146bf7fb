"""Inline PTX as calls to the emulator, one instruction at a time. An instruction with no model is an error."""

import re
from collections.abc import Callable, Sequence

Operands = list[list[str]]
"""C++ expressions. An operand such as `{%0, %1}` has several."""
Model = Callable[[re.Match[str], Operands], str]

_MODELS: dict[str, Model] = {}


def _models(opcode: str) -> Callable[[Model], Model]:
    return lambda model: _MODELS.setdefault(opcode, model)


def _array(kind: str, name: str, items: Sequence[str]) -> str:
    return f"{kind} {name}[] = {{{', '.join(items)}}};"


def _addresses(registers: Sequence[str]) -> list[str]:
    return [f"&{register}" for register in registers]


@_models(r"cvt\.f32\.(f16|bf16)")
def _widen(match: re.Match[str], operands: Operands) -> str:
    (result,), (bits,) = operands
    return f"{result} = simt::decode(simt::{match[1]}, {bits});"


@_models(r"cvt\.rn\.(f16|bf16)x2\.f32")
def _pack(match: re.Match[str], operands: Operands) -> str:
    (result,), (high,), (low,) = operands
    return f"{result} = simt::encode(simt::{match[1]}, {high}) << 16 | simt::encode(simt::{match[1]}, {low});"


@_models(r"cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32")
def _pack_fp8(match: re.Match[str], operands: Operands) -> str:
    (result,), (high,), (low,) = operands
    return f"{result} = simt::encode(simt::{match[1]}, {high}) << 8 | simt::encode(simt::{match[1]}, {low});"


@_models(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def _widen_fp8(match: re.Match[str], operands: Operands) -> str:
    (result,), (codes,) = operands
    high, low = (f"simt::decode(simt::{match[1]}, {codes} >> {shift})" for shift in (8, 0))
    return f"{result} = simt::encode(simt::f16, {high}) << 16 | simt::encode(simt::f16, {low});"


@_models(r"mul\.rn\.f16x2")
def _multiply_halves(match: re.Match[str], operands: Operands) -> str:
    (result,), (a,), (b,) = operands
    high, low = (f"simt::decode(simt::f16, {a} >> {n}) * simt::decode(simt::f16, {b} >> {n})" for n in (16, 0))
    return f"{result} = simt::encode(simt::f16, {high}) << 16 | simt::encode(simt::f16, {low});"


@_models(r"mov\.b32")
def _unpack_halves(match: re.Match[str], operands: Operands) -> str:
    (low, high), (word,) = operands
    return f"{low} = {word} & 0xffff; {high} = {word} >> 16;"


@_models(r"ex2\.approx\.ftz\.f32")
def _exp2(match: re.Match[str], operands: Operands) -> str:
    (result,), (x,) = operands
    return f"{result} = {x} < -126.0f ? 0.0f : __builtin_exp2f({x});"


@_models(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16")
def _load_matrix(match: re.Match[str], operands: Operands) -> str:
    registers, (row,) = operands
    call = f"simt::load_matrix({match[1]}, {int(bool(match[2]))}, {row}, d_);"
    return _array("uint32_t *", "d_", _addresses(registers)) + call


@_models(r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.(f16|bf16|tf32)\.(\2)\.f32")
@_models(r"mma\.sync\.aligned\.m16n8k(32)\.row\.col\.f32\.(e4m3|e5m2)\.(e4m3|e5m2)\.f32")
def _multiply(match: re.Match[str], operands: Operands) -> str:
    d, a, b, c = operands
    arrays = [("float *", "d_", _addresses(d)), ("uint32_t", "a_", a), ("uint32_t", "b_", b), ("float", "c_", c)]
    call = f"simt::mma({{{match[1]}, simt::{match[2]}, simt::{match[3]}, SHORT_FP8_SUMS, d_, a_, b_, c_}});"
    return "".join(_array(*array) for array in arrays) + call


@_models(r"red\.global\.add(\.v4)?\.f32")
def _add_to_global(match: re.Match[str], operands: Operands) -> str:
    (target,), terms = operands
    return _array("float", "t_", terms) + f"simt::add_to_global({target}, t_, {len(terms)});"


@_models(r"cp\.async\.c[ag]\.shared\.global(\.L2::\d+B)?")
def _copy_async(match: re.Match[str], operands: Operands) -> str:
    (target,), (source,), (size,) = operands[:3]
    return f"simt::copy_async({target}, {source}, {size}, {operands[-1][0]});"


@_models(r"cp\.async\.commit_group")
def _commit_copies(match: re.Match[str], operands: Operands) -> str:
    return "simt::commit_copies();"


@_models(r"cp\.async\.wait_group")
def _wait_for_copies(match: re.Match[str], operands: Operands) -> str:
    return f"simt::wait_for_copies({operands[0][0]});"


def _instruction_to_cpp(instruction: str, arguments: Sequence[str]) -> str:
    opcode, _, rest = instruction.strip().partition(" ")
    operands = [
        [f"({arguments[int(item[1:])]})" if item[0] == "%" else item for item in re.findall(r"[^][{},\s]+", group)]
        for group in re.findall(r"\{.*?\}|[^,\s]+", rest)
    ]
    for pattern, model in _MODELS.items():
        if match := re.fullmatch(pattern, opcode):
            return f"{{ {model(match, operands)} }}"
    raise NotImplementedError(f"the emulator has no model of the PTX instruction {opcode}")


def ptx_to_cpp(template: str, arguments: Sequence[str]) -> str:
    """`arguments` are the C++ expressions that stand for %0, %1 and so on."""
    return " ".join(_instruction_to_cpp(part, arguments) for part in template.split(";") if part.strip())
