"""What sets a problem apart from a plain product. A pipeline refuses any that it does not list.

Features are named after the fields of `Problem` and `Operand`. So a new field is refused by every
pipeline, until one by one they are taught to handle it.
"""

from dataclasses import MISSING, fields
from functools import lru_cache

from epigemm.spec.problem import Problem

_IN_EVERY_PROBLEM = {"m", "n", "k", "a", "b", "ds", "e", "epilogue"}

MIXED_TYPES = "A and B of two types"
USUAL_FEATURES = frozenset(
    {"batch", "groups", "layout", "stride", "axes", "shared", "reductions", "open m", MIXED_TYPES}
)


@lru_cache(maxsize=64)
def features_of(problem: Problem) -> frozenset[str]:
    optional = {x.name for x in fields(problem)} - _IN_EVERY_PROBLEM
    found = {name for name in optional if getattr(problem, name)}
    for operand in (parameter.operand for parameter in problem.signature):
        defaults = (x for x in fields(operand) if x.default is not MISSING)
        found |= {x.name for x in defaults if getattr(operand, x.name) != x.default}
    found |= {f"open {name}" for name in problem.open_extents}
    derived = {
        "reductions": problem.epilogue.reductions,
        MIXED_TYPES: problem.a.dtype != problem.b.dtype,
    }
    return frozenset(found | {name for name, is_present in derived.items() if is_present})
