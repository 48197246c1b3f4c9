"""Finds the products among a program's output, or in a script, and reads each."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from epigemm._cases import Case
from epigemm._shapes import blas
from epigemm._shapes.entries import Entry, Fields, logged
from epigemm._shapes.table import COLOUR, DELIMITERS, cells_of, plain
from epigemm.runtime.store.requests import parse_request
from epigemm.spec.errors import UsageError, brief
from epigemm.spec.routines import RoutineProblem

Reader = Callable[[Fields], Entry]  # it takes the user's flags

# A record may follow a rank, a time or half a progress bar. Each of these starts with a literal
# character, which makes the search several times quicker.
_START = re.compile(
    r"hipblaslt-bench|rocblas-bench|ckProfiler"
    rf"|(?:ScaledG|G)emm\w{{0,20}}TunableOp_[\w:<>]{{1,99}}\"?\s*[{DELIMITERS}]"
    r"|\{\"version\": \d+, \"(?:target|m)\":"
    r"|\{[^{}]{0,4000}?\b(?:rocblas_function[\"']?\s*:|function[\"']?\s*:\s*[\"']?matmul\b)"
)
_PROGRAM_IN_A_VARIABLE = re.compile(r"\$\{?\w+\}?\"?\s+(?=--?[a-z]|gemm)")
_END_OF_A_COMMAND = re.compile(r"\s\d>|[#|;&<>`]")
_LONGEST_COMMAND = 2**16

_SYNONYMS = {
    "f": "function", "rocblas_function": "function", "r": "precision", "batch": "batch_count",
    "sizem": "m", "sizen": "n", "sizek": "k", "transposea": "transa", "transposeb": "transb",
}  # fmt: skip
_ROCBLAS_FUNCTION = re.compile(
    r"(?:rocblas_)?([hsdcz])?gemm(_strided)?(_batched)?(?:_ex3?)?(?:_64)?"
)

_TORCH_TYPE = r"(Float\d_[^_]+(?:_x2)?|[^_]+)"
_TUNABLE_NAME = re.compile(
    rf"Gemm(AndBias|StridedBatched|)TunableOp_([^_]+)_[NT]{{2}}"
    rf"|ScaledGemmTunableOp_{_TORCH_TYPE}_{_TORCH_TYPE}_{_TORCH_TYPE}_[NT]{{2}}"
)
_TUNABLE_SIZES = re.compile(
    r"(?P<transa>[ntc])(?P<transb>[ntc])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)"
    r"(?:_B_(?P<batch_count>\d+))?(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?"
    r"(?:_rw_(?P<rowwise>[01]))?(?:_bias_(?P<bias_type>\w+))?",
    re.IGNORECASE,
)

# The types of A, B and E, by ckProfiler's number for them.
_CK_PLAIN = {"0": "f32 f32 f32", "1": "f16 f16 f16", "2": "bf16 bf16 bf16", "3": "i8 i8 i8"}
_CK_TYPES = {
    "gemm": _CK_PLAIN | {"4": "fp8 fp8 fp8"},
    "gemm_universal": _CK_PLAIN | {"4": "fp8 f16 f16", "5": "f16 fp8 f16", "7": "fp8 fp8 bf16"},
}
_CK_LAYOUTS = {"0": "RR", "1": "RC", "2": "CR", "3": "CC"}


def records(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each line's number and its text from the first record on, so that repeats are equal."""
    unfinished = ""
    for number, line in enumerate(lines, 1):
        if "\x1b" in line:
            line = COLOUR.sub("", line)
        if "#" in line and line.lstrip().startswith("#"):
            line = ""
        if unfinished:
            line, unfinished = f"{unfinished} {line}", ""
        if "\\" in line and line.rstrip().endswith("\\") and len(line) < _LONGEST_COMMAND:
            unfinished = f"{line.rstrip()[:-1]} "
        elif start := _start_in(line):
            yield number, line[start.start() :]
    if start := _start_in(unfinished):
        yield number, unfinished[start.start() :]


def _start_in(line: str) -> re.Match[str] | None:
    return _START.search(line) or (_PROGRAM_IN_A_VARIABLE.search(line) if "$" in line else None)


def readers(text: str) -> Iterator[tuple[str, Reader]]:
    """The format and the reader of each record in `text`. Threads may put several on one line."""
    if text.startswith('{"version"'):
        yield "record", partial(_request, text)
        return
    starts = [x.start() for x in _START.finditer(text)] or [0]
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        record = text[start:end]
        if record.startswith(("Gemm", "ScaledGemm")):
            yield "tunableop", partial(_tunableop, record)
        elif not record.startswith("{"):
            yield from _command(_END_OF_A_COMMAND.split(plain(record), maxsplit=1)[0])
        elif "BLAS_PARAMS" not in text[max(start - 20, 0) : start]:  # TunableOp's row, once more
            program = "rocblas" if "rocblas_function" in record else "hipblaslt"
            yield program, partial(_profile, program, record)


def _command(text: str) -> Iterator[tuple[str, Reader]]:
    """Reads a command line. It yields nothing for one that is no product, such as a --help."""
    program, *words = (word.strip("\"'") for word in text.split())
    is_named = not program.startswith("$")
    if program.startswith("ckProfiler") or (not is_named and words[:1] and words[0] in _CK_TYPES):
        if words[1:] and re.match(r"[\d$]", words[1]):
            yield "ckprofiler", partial(_ck_profiler, words)
        return
    given, name = dict[str, str](), ""
    for word in words:
        if flag := re.fullmatch(r"--?([A-Za-z]\w*)(?:=(.*))?", word):
            name = flag[1].lower()
            given[name] = flag[2] or "true"
        elif name:
            given[name], name = word, ""
    theirs = _with_usual_names(given)
    has_sizes = bool(theirs.keys() & {"m", "n", "k"})
    if is_named:
        is_product, is_rocblas = has_sizes or "function" in theirs, program.startswith("rocblas")
    else:
        is_product = has_sizes and bool(theirs.keys() & {"function", "transa", "precision"})
        is_rocblas = "transposea" in given or theirs.get("function", "matmul") != "matmul"
    if is_product:
        program = "rocblas" if is_rocblas else "hipblaslt"
        yield program, partial(_call, program, theirs)


def _with_usual_names(given: Fields) -> dict[str, str]:
    return {_SYNONYMS.get(name.lower(), name.lower()): value for name, value in given.items()}


def _profile(program: str, record: str, flags: Fields) -> Entry:
    """Reads a flat mapping from YAML's events, which keeps N a letter and never recurses."""
    import yaml  # slow to import

    mapping = plain(record[: record.find("}") + 1])
    try:
        events = list(yaml.parse(mapping, getattr(yaml, "CBaseLoader", yaml.BaseLoader)))[3:-3]
    except (yaml.YAMLError, UnicodeError):
        events = []
    if not events or not all(isinstance(x, yaml.ScalarEvent) for x in events):
        raise UsageError("it is not a whole, flat mapping in YAML")
    pairs = zip(events[::2], events[1::2], strict=True)
    return _call(program, _with_usual_names({x.value: y.value for x, y in pairs if y.value}), flags)


def _call(program: str, theirs: Fields, flags: Fields) -> Entry:
    function = theirs.get("function", "gemm" if program == "rocblas" else "matmul")
    if program == "hipblaslt" and function == "matmul":
        return blas.entry(theirs, flags, "f16")
    if program == "hipblaslt" or not (parts := _ROCBLAS_FUNCTION.fullmatch(function)):
        raise UsageError(f"{brief(function)} is another routine")
    letter, is_strided, is_batched = parts.groups()
    implied = {"batch_mode": "0" if is_strided else "1"} | ({"precision": letter} if letter else {})
    implied |= {} if is_batched else {"batch_count": "1"}
    return blas.entry({**theirs, **implied}, flags, "f32")


def _tunableop(record: str, flags: Fields) -> Entry:
    delimiter = next(x for x in record if x in DELIMITERS)
    operation, signature, *_ = *filter(None, cells_of(record, delimiter)), ""
    if not (name := _TUNABLE_NAME.fullmatch(operation.rstrip('"'))):
        raise UsageError(f"{brief(operation)} is another operation")
    if not (sizes := _TUNABLE_SIZES.fullmatch(signature)):
        raise UsageError("its second field is not like tn_1536_40_512_ld_512_512_1536")
    theirs = {key: value for key, value in sizes.groupdict().items() if value}
    kind, dtype, *types = name.groups()
    if dtype:
        theirs |= {"precision": dtype, "bias_vector": str(kind == "AndBias")}
    else:
        theirs |= dict(zip(("a_type", "b_type", "d_type"), types, strict=True))
        theirs |= dict.fromkeys(("scalea", "scaleb"), "v" if sizes["rowwise"] == "1" else "s")
        theirs["bias_vector"] = str(theirs.get("bias_type", "None") != "None")
    return blas.entry(theirs, flags, "f32")


def _ck_profiler(words: list[str], flags: Fields) -> Entry:
    operation, *numbers = words
    if operation not in _CK_TYPES:
        raise UsageError(f"{brief(operation)} is another operation")
    if len(numbers) < 12:
        raise UsageError(f"{operation} has fewer than its 12 numbers")
    types, layouts = _CK_TYPES[operation].get(numbers[0]), _CK_LAYOUTS.get(numbers[1])
    if not (types and layouts):
        what = f"layout {brief(numbers[1])}" if types else f"type {brief(numbers[0])}"
        raise UsageError(f"epigemm lacks the {what} of {operation}")
    strides = ["0" if re.fullmatch(r"-\d+", x) else x for x in numbers[9:12]]
    names = "dtype b_dtype e_dtype a_layout b_layout m n k stride_a stride_b stride_e epilogue"
    values = *types.split(), *layouts, *numbers[6:9], *strides, "acc"
    fields = dict(zip(names.split(), values, strict=True))
    # A line must give a split, so 1 is no wish for none. With 0 or less CK tries several.
    if operation == "gemm_universal" and numbers[12:] and not re.match(r"-|[01]$", numbers[12]):
        fields["kbatch"] = numbers[12]
    return logged(fields, flags)


def _request(record: str, flags: Fields) -> Entry:
    problem, config, _ = parse_request(record)
    if isinstance(problem, RoutineProblem) or problem.listed:
        raise UsageError("it is an internal kernel, which only a library can hold")
    return Entry(Case(problem, config), {})
