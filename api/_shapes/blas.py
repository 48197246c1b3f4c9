"""Turns the arguments of a column-major BLAS product into a row-major problem.

A row-major caller gets A @ B by asking BLAS for B^T A^T. So our M is their n and our N their m, our
A is their B and our B their A. The arguments have hipblaslt-bench's names, in lower case.
"""

import math
from collections.abc import Iterator
from functools import partial

from epigemm._cases import read_number
from epigemm._shapes.entries import Blocks, Entry, Fields, element_type, is_set, layout_of, logged
from epigemm.spec.errors import UsageError, brief

_SCALES = {"0": "", "false": "", "1": "scalar", "true": "scalar", "s": "scalar", "scalar": "scalar"}
_MX_SCALES = ("3", "1001")  # the second has the same scales in hipBLASLt's own order
_SCALES |= dict.fromkeys(_MX_SCALES, "")
_VECTOR_SCALES = ("2", "v", "vector")
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_tanh", "swish": "silu", "sigmoid": "sigmoid"}
_LARGEST = 2**63


def entry(theirs: Fields, flags: Fields, usual_type: str) -> Entry:
    """`usual_type` is what their program takes when a line names no type."""
    has = partial(is_set, theirs)
    for operation in ("gradient", "grouped_gemm"):
        if has(operation):
            raise UsageError(f"{operation} is another operation")
    if missing := [name for name in "mnk" if name not in theirs]:
        raise UsageError(f"it has no {' or '.join(missing)}")
    n, m, k = (read_number(name, theirs[name]) for name in "mnk")
    batch = read_number("batch_count", theirs.get("batch_count", "1"))
    fields = {"m": str(m), "n": str(n), "k": str(k)} | ({"batch": str(batch)} if batch != 1 else {})
    fields["a_layout"] = layout_of("transB", theirs.get("transb", "N"))
    fields["b_layout"] = layout_of("transA", theirs.get("transa", "N"))

    def first(*names: str) -> str | None:
        return next((theirs[name] for name in names if name in theirs), None)

    types = {
        "dtype": first("b_type", "precision", "a_type"),
        "b_dtype": first("a_type", "precision"),
        "e_dtype": first("d_type", "c_type", "precision"),
    }
    blocks = {}
    for ours, name, scale in ("a", "dtype", "scaleb"), ("b", "b_dtype", "scalea"):
        if theirs.get(scale) in _MX_SCALES and (codes := types[name]):
            blocks[ours] = Blocks.mx("f4e2m1" if codes == "f4_r" else element_type(codes))
            types[name] = "fp8"  # which the blocks replace
    fields |= {name: element_type(text) for name, text in types.items() if text}
    assumed = {x: flags[x] for x in types if x in flags and x not in fields}
    if "dtype" not in fields:
        assumed.setdefault("dtype", usual_type)

    ds, fields["epilogue"] = _epilogue(theirs)
    fields["ds"] = " ".join(ds.values())
    if result := fields.get("e_dtype"):
        fields["e_dtype"] += f" {element_type(theirs.get('aux_type', result))}" * has("use_e")
        fields["e_dtype"] += " f32" * has("amaxd")

    names = {role: f"d{index}" for index, role in enumerate(ds)} | {"a": "a", "b": "b"}
    shared = set(ds) - {"c"} - ({"bias"} if theirs.get("bias_stride", "0") != "0" else set())
    # By our name for it: their letters for a matrix, and the number and the length of its lines.
    matrices = {
        "a": ("b", (m, k) if fields["a_layout"] == "R" else (k, m)),
        "b": ("a", (k, n) if fields["b_layout"] == "R" else (n, k)),
        "e": ("dc", (m, n)),
    } | ({"ds": ("c", (m, n))} if "c" in ds else {})
    is_strided = batch > 1 and theirs.get("batch_mode", "0") == "0"  # or else it has pointers
    for ours, (letters, (lines, length)) in matrices.items():
        stride = max(_stride("a leading stride", first(*(f"ld{x}" for x in letters))), 0)
        step = _stride("a batch stride", first(*(f"stride_{x}" for x in letters)))
        fields[f"stride_{ours}"] = str(stride)
        if not is_strided or step in (-1, lines * (stride or length)):
            continue
        if ours == "e":
            _check_outputs_apart(batch, step, lines, stride or length, length)
        fields[f"batch_stride_{ours}"] = str(step)
        shared |= set() if step else {"c" if ours == "ds" else ours}
    calls = read_number("call_count", theirs.get("call_count", "1"), 1, _LARGEST)
    return logged(fields, flags, assumed, [names[x] for x in shared], blocks)._replace(calls=calls)


def _stride(name: str, text: str | None) -> int:
    """-1 stands for packed."""
    return -1 if text is None else read_number(name, text, -1, _LARGEST)


def _check_outputs_apart(batch: int, step: int, rows: int, stride: int, columns: int) -> None:
    """The outputs may follow each other, or interleave their rows, as attention's heads do."""
    are_interleaved = step >= columns and (batch - 1) * step + columns <= stride
    if step < (rows - 1) * stride + columns and not are_interleaved:
        raise UsageError("the outputs of the batch overlap")


def _epilogue(theirs: Fields) -> tuple[dict[str, str], str]:
    """The Ds by role, and the text of `activation(alpha * scales * acc + bias + beta * C)`."""
    ds: dict[str, str] = {}

    def d(role: str, axes: str, dtype: str | None = "f32") -> str:
        ds[role] = f"{axes}:{element_type(dtype)}" if dtype else axes
        return f"d{len(ds) - 1}"

    def scales(*names_and_axes: tuple[str, str]) -> Iterator[str]:
        for name, axis in names_and_axes:
            mode = theirs.get(name.lower(), "0").lower()
            if (axes := axis if mode in _VECTOR_SCALES else _SCALES.get(mode)) is None:
                raise UsageError(f"{name} is {brief(mode)}, which is no known kind of scale")
            yield from [d(name, axes)] if axes else []

    def times(name: str, usual: str) -> list[str]:
        return [] if (factor := _real(theirs, name, usual)) == "1" else [factor]

    product = [*times("alpha", "1"), "acc", *scales(("scaleB", "m"), ("scaleA", "n"))]
    product += [d("alpha", "n")] if is_set(theirs, "scalealpha_vector") else []
    terms = [" * ".join(product)]
    if is_set(theirs, "bias_vector"):
        bias_type = theirs.get("bias_type", "default")
        terms.append(d("bias", "n", None if bias_type == "default" else bias_type))
    if _real(theirs, "beta", "0") != "0":
        c = d("c", "mn", theirs.get("c_type"))
        terms.append(" * ".join([*times("beta", "0"), c, *scales(("scaleC", "scalar"))]))
    before = f"({' + '.join(terms)})"
    results = [" * ".join([_activated(before, theirs), *scales(("scaleD", "scalar"))])]
    results += [before] * is_set(theirs, "use_e")
    results += [f"max(abs({_activated(before, theirs)}))"] * is_set(theirs, "amaxd")
    return ds, ", ".join(results)


def _activated(x: str, theirs: Fields) -> str:
    name = theirs.get("activation_type", "none").lower()
    if name == "clamp":  # the logs leave its bounds out, and these are hipblaslt-bench's own
        x = f"maximum({x}, {_real(theirs, 'activation_arg1', '0')})"
        is_bounded = theirs.get("activation_arg2", "inf").lstrip(".") != "inf"
        return f"minimum({x}, {_real(theirs, 'activation_arg2', '')})" if is_bounded else x
    if name != "none" and name not in _ACTIVATIONS:
        raise UsageError(f"epigemm does not know the activation {brief(name)}")
    return f"{_ACTIVATIONS.get(name, '')}{x}"


def _real(theirs: Fields, name: str, usual: str) -> str:
    """A number as an epilogue spells it. A whole one stays an integer, for integer products."""
    try:
        number = float(text := theirs.get(name, usual))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"{name} is {brief(text)}; it must be a finite number")
    return str(int(number)) if number.is_integer() and abs(number) < 2**24 else repr(number)
