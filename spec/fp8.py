"""Gives `fp8` and `bf8` the flavour that a target has: OCP, or FNUZ on the MI300."""

from collections.abc import Sequence
from dataclasses import replace

from epigemm.spec.dtypes import FLAVOURED, DType
from epigemm.spec.errors import UsageTypeError
from epigemm.spec.operand import Operand
from epigemm.spec.signature import Parameter, Role
from epigemm.spec.targets.hardware import Target


def native_flavours(dtype: DType, target: Target) -> list[DType]:
    """The target's types with this one's exponent bits. There are none unless it is an fp8."""
    flavours = next((pair for pair in FLAVOURED.values() if dtype in pair), ())
    return [flavour for flavour in flavours if flavour in target.fp8]


def in_flavour_of(target: Target, parameter: Parameter) -> Operand:
    """Refuses an fp8 type that the target lacks, except as codes, which any kernel can decode."""
    name, operand, dtype = parameter.name, parameter.operand, parameter.dtype
    if not dtype.is_fp8:
        return operand
    native = native_flavours(dtype, target)
    if native and operand.dtype in FLAVOURED:
        return replace(operand, dtype=native[0])
    if operand.block:
        return replace(operand, dtype=dtype)
    if dtype not in native:
        advice = _how_to_convert(name, dtype, native) * (parameter.role is not Role.OUTPUT)
        raise UsageTypeError(
            f"{name} is {operand.dtype}, which {target} lacks; "
            f"use {native[0] if native else 'f16 or bf16'}{advice}"
        )
    return operand


def _how_to_convert(name: str, dtype: DType, native: Sequence[DType]) -> str:
    """Advice for an error. OCP and FNUZ differ in exponent bias, so their bytes do not mix."""
    if not native:
        return ", and convert its values"
    is_halved = float(dtype.info.max) > float(native[0].info.max)  # or the largest would be NaN
    numpy, torch = f"{name}.astype(np.float32)", f"{name}.float()"
    if is_halved:
        numpy, torch = f"({numpy} / 2)", f"({torch} / 2)"
    wanted, factor = native[0].numpy.name, name if name.startswith("d") else "acc"
    doubling = f", and multiply {factor} by 2 in the epilogue" * is_halved
    return (
        f". Do not view its bytes as that type. Convert its values with "
        f"`{numpy}.astype(ml_dtypes.{wanted})` or `{torch}.to(torch.{wanted})`{doubling}"
    )
