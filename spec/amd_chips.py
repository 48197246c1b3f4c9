"""The AMD GPUs: one row of facts each."""

from dataclasses import dataclass

from epigemm.spec.dtypes import (
    BF16,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    F16,
    F32,
    F64,
    I8,
    DType,
    accumulator_type,
)
from epigemm.spec.hardware import Gpu, MatrixInstruction


@dataclass(frozen=True, kw_only=True)
class AmdGpu(Gpu):
    driver: str = "hip"


def _instructions(
    prefix: str, *rows: tuple[tuple[DType, ...], int, int, int]
) -> tuple[MatrixInstruction, ...]:
    def name(dtype: DType, m: int, n: int, k: int) -> str:
        return (
            f"{prefix}_{accumulator_type(dtype, dtype)}_".upper()
            + f"{m}x{n}x{k}_{str(dtype).upper()}"
        )

    return tuple(
        MatrixInstruction(name(dtype, m, n, k), dtype, (m, n, k))
        for dtypes, m, n, k in rows
        for dtype in dtypes
    )


_CDNA = (((F16, BF16), 32, 32, 8), ((F16, BF16), 16, 16, 16), ((F32, F64), 16, 16, 4))
AMD_GPUS = (
    AmdGpu(
        name="gfx90a",
        products=("mi210", "mi250", "mi250x"),
        compute_units=104,
        wave_size=64,
        shared_bytes=65536,
        fp8=(),
        instructions=_instructions("MFMA", *_CDNA, ((I8,), 32, 32, 8), ((I8,), 16, 16, 16)),
    ),
    AmdGpu(
        name="gfx942",
        products=("mi300a", "mi300x", "mi325x"),
        compute_units=304,
        wave_size=64,
        shared_bytes=65536,
        fp8=(E4M3_FNUZ, E5M2_FNUZ),
        instructions=_instructions(
            "MFMA",
            *_CDNA,
            ((I8, E4M3_FNUZ, E5M2_FNUZ), 32, 32, 16),
            ((I8, E4M3_FNUZ, E5M2_FNUZ), 16, 16, 32),
        ),
    ),
    AmdGpu(
        name="gfx950",
        products=("mi350x", "mi355x"),
        compute_units=256,
        wave_size=64,
        shared_bytes=163840,
        fp8=(E4M3, E5M2),
        instructions=_instructions("MFMA", ((F16, BF16, I8, E4M3, E5M2), 32, 32, 16), *_CDNA),
    ),
    AmdGpu(
        name="gfx1100",
        products=("rx7900xtx", "w7900"),
        compute_units=96,
        wave_size=32,
        shared_bytes=65536,
        fp8=(),
        instructions=_instructions("WMMAR3", ((F16, BF16, I8), 16, 16, 16)),
    ),
    AmdGpu(
        name="gfx1201",
        products=("rx9070xt", "r9700"),
        compute_units=64,
        wave_size=32,
        shared_bytes=65536,
        fp8=(E4M3, E5M2),
        instructions=_instructions("WMMAR4", ((F16, BF16, I8, E4M3, E5M2), 16, 16, 16)),
    ),
)
