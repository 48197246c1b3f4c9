"""What sets a problem apart from a plain product. A pipeline refuses any that it does not list.

Features are named after the fields of `Problem` and `Operand`. So a new field is refused by every
pipeline, until one by one they are taught to handle it.
"""

from dataclasses import MISSING, fields
from functools import lru_cache

from epigemm.spec.operand import QUANTIZATION, Operand
from epigemm.spec.problem import Problem

_IN_EVERY_PROBLEM = {"m", "n", "k", "a", "b", "ds", "e", "epilogue", "dtype"}
_NAMED_BELOW = {"k_groups", "gathered", "listed", "step", *QUANTIZATION}

MIXED_TYPES, OPEN_SIZES = "A and B of two types", "open sizes other than M"
USUAL_FEATURES = frozenset({
    "batch", "groups", "layout", "stride", "batch_stride", "axes", "shared", "reductions", "open m",
    OPEN_SIZES, MIXED_TYPES,
})  # fmt: skip
# A problem has at most one of the first three.
PAIR, INTERLEAVED, SUMMED = "a pair of Bs", "an interleaved pair of Bs", "the sum of two products"
STEPS = "a D or an output with step=2"
QUANTIZED = "quantised operands"  # a pipeline's `refusal` says which formats it lacks
GATHERED_ROWS, K_GROUPS, GATHERED_K = "gathered rows of A", "groups along K", "gathered lines of K"
# Those of a single call.
ALL_FEATURES = USUAL_FEATURES | {
    PAIR, INTERLEAVED, SUMMED, STEPS, QUANTIZED, GATHERED_ROWS, K_GROUPS, GATHERED_K,
}  # fmt: skip
# Only a kernel of our own, which takes its addresses and its place from the frame, can be listed.
LISTED = "a list of problems in one launch"


@lru_cache(maxsize=64)
def features_of(problem: Problem) -> frozenset[str]:
    records: list[Problem | Operand] = [problem, *(x.operand for x in problem.signature)]
    found = {
        x.name
        for record in records
        for x in fields(record)
        if x.name not in _IN_EVERY_PROBLEM | _NAMED_BELOW
        and getattr(record, x.name) != (None if x.default is MISSING else x.default)
    }
    found |= {"open m" if name == "m" else OPEN_SIZES for name in problem.open_ranges}
    derived = {
        "reductions": problem.epilogue.reductions,
        MIXED_TYPES: problem.a.dtype != problem.b.dtype and not problem.is_quantized,
        QUANTIZED: problem.is_quantized,
        GATHERED_ROWS: problem.gathered and problem.groups,
        K_GROUPS: problem.k_groups,
        GATHERED_K: problem.gathered and problem.k_groups,
        LISTED: problem.listed,
        PAIR: problem.accumulators > 1 and not problem.is_interleaved,
        INTERLEAVED: problem.is_interleaved,
        SUMMED: problem.is_summed,
        STEPS: problem.has_stepped_sides,
    }
    return frozenset(found | {name for name, is_present in derived.items() if is_present})
