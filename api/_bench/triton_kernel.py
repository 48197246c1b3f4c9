# mypy: ignore-errors
# Triton compiles only part of Python.
# ruff: noqa: RET505, RUF005
"""The hand-fused Triton peer: persistent, with TMA loads and stores where rows are aligned.

The epilogue comes as a constant program of (op, x, y) steps, which Triton unrolls as it compiles.
"""

import triton
import triton.language as tl


@triton.jit
def _step(op: tl.constexpr, x, y):
    if op == "add":
        return x + y
    elif op == "subtract":
        return x - y
    elif op == "multiply":
        return x * y
    elif op == "relu":
        return tl.maximum(x, 0.0)
    elif op == "sigmoid":
        return tl.sigmoid(x)
    elif op == "silu":
        return x * tl.sigmoid(x)
    elif op == "gelu":
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(op == "gelu_tanh")
        return x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@triton.jit
def _read_d(d, kind: tl.constexpr, top, left, rows, columns, M, N):
    if kind == "tma":
        return d.load([top, left]).to(tl.float32)
    elif kind == "mn":
        inside = (rows[:, None] < M) & (columns[None, :] < N)
        return tl.load(d + rows[:, None] * N + columns[None, :], inside).to(tl.float32)
    elif kind == "m":
        return tl.load(d + rows, rows < M).to(tl.float32)[:, None]
    else:
        return tl.load(d + columns, columns < N).to(tl.float32)[None, :]


@triton.jit
def fused_gemm(
    a, b, ds, e, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    KINDS: tl.constexpr, OPS: tl.constexpr, XS: tl.constexpr, YS: tl.constexpr,
    TMA: tl.constexpr, TMA_OUT: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GRID: tl.constexpr,
):  # fmt: skip
    down: tl.constexpr = (M + BM - 1) // BM
    across: tl.constexpr = (N + BN - 1) // BN
    for tile in tl.range(tl.program_id(0), down * across, GRID):
        row, column = tl.swizzle2d(tile // across, tile % across, down, across, 8)
        top, left = row * BM, column * BN
        rows, columns = top + tl.arange(0, BM), left + tl.arange(0, BN)
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            if TMA:
                x, y = a.load([top, k]), b.load([left, k])
            else:
                ks = k + tl.arange(0, BK)[None, :]
                x = tl.load(a + (rows % M)[:, None] * K + ks, ks < K, other=0.0)
                y = tl.load(b + (columns % N)[:, None] * K + ks, ks < K, other=0.0)
            acc = tl.dot(x, y.T, acc)
        values = (acc,)
        for i in tl.static_range(len(KINDS)):
            values = values + (
                _read_d(ds[i], tl.constexpr(KINDS[i]), top, left, rows, columns, M, N),
            )
        for i in tl.static_range(len(OPS)):
            values = values + (_step(tl.constexpr(OPS[i]), values[XS[i]], values[YS[i]]),)
        if TMA_OUT:
            e.store([top, left], values[len(KINDS) + len(OPS)].to(e.dtype))
        else:
            inside = (rows[:, None] < M) & (columns[None, :] < N)
            tl.store(
                e + rows[:, None] * N + columns[None, :], values[len(KINDS) + len(OPS)], inside
            )
