"""What sets a problem apart from a plain product. A pipeline refuses any that it does not list.

Features are named after the fields of `Problem` and `Operand`. So a new field is refused by every
pipeline, until one by one they are taught to handle it.
"""

from dataclasses import MISSING, fields
from functools import lru_cache

from epigemm.spec.operand import QUANTIZATION
from epigemm.spec.problem import Problem

_IN_EVERY_PROBLEM = {"m", "n", "k", "a", "b", "ds", "e", "epilogue"}
_FORMS = {"k_groups", "gathered", "listed"}  # which have the names below

MIXED_TYPES, OPEN_SIZES = "A and B of two types", "open sizes other than M"
USUAL_FEATURES = frozenset({
    "batch", "groups", "layout", "stride", "batch_stride", "axes", "shared", "reductions", "open m",
    OPEN_SIZES, MIXED_TYPES,
})  # fmt: skip
# A problem has at most one of the first three.
PAIR, INTERLEAVED, SUMMED = "a pair of Bs", "an interleaved pair of Bs", "the sum of two products"
STEPS = "a D or an output with step=2"
ALL_FEATURES = USUAL_FEATURES | {PAIR, INTERLEAVED, SUMMED, STEPS}  # of plain operands
# A pipeline that lists this says in its `refusal` which formats it lacks.
QUANTIZED = "quantised operands"
GATHERED_ROWS, K_GROUPS, GATHERED_K = "gathered rows of A", "groups along K", "gathered lines of K"
# Only a kernel of our own, which takes its addresses and its place from the frame, can be listed.
LISTED = "a list of problems in one launch"
INDIRECT_FEATURES = frozenset({QUANTIZED, GATHERED_ROWS, K_GROUPS, GATHERED_K})
_NAMED_OTHERWISE = ("step", *QUANTIZATION)


@lru_cache(maxsize=64)
def features_of(problem: Problem) -> frozenset[str]:
    optional = [x for x in fields(problem) if x.name not in _IN_EVERY_PROBLEM | _FORMS]
    found = {x.name for x in optional if getattr(problem, x.name) not in (None, x.default)}
    for operand in (parameter.operand for parameter in problem.signature):
        defaults = (
            x
            for x in fields(operand)
            if x.default is not MISSING and x.name not in _NAMED_OTHERWISE
        )
        found |= {x.name for x in defaults if getattr(operand, x.name) != x.default}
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
