"""The one search: each pipeline proposes configs and checks them, and the cost model ranks them."""

from dataclasses import replace
from typing import NamedTuple

from epigemm.compiler.search.record import Family, PipelineRecord
from epigemm.compiler.search.unfused import UNFUSED
from epigemm.spec.config import Config, Pipeline, given_fields
from epigemm.spec.errors import UsageError
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Target
from epigemm.spec.tiling.base import Tiling


class Found(NamedTuple):
    ranked: list[Tiling]  # best first; there is at least one
    refusals: list[str]  # of the configs and pipelines that were passed over


def search(family: Family, problem: Problem, target: Target, given: Config) -> Found:
    """Finds the valid tilings that have every given field, or raises the first refusal."""
    if given.pipeline:
        records = [record_of(family, Pipeline(given.pipeline), target)]
    else:
        records = family.defaults(target, given)
        if problem.is_indirect:  # `linalg` comes last, even where it is otherwise never a default
            plain = record_of(family, Pipeline.LINALG, target)
            records = [*(x for x in records if x is not plain), plain]
    valid: dict[Tiling, PipelineRecord] = {}
    of_configs, of_problem = list[str](), list[str]()
    for record in records:
        is_decoding = problem.is_indirect and record.pipeline is Pipeline.LINALG
        if valid and (is_decoding or record.is_last_resort(problem, given)):
            continue
        reason = record.refusal(problem, target)
        if (given.tail_split or 1) > 1 and not record.splits_tail:
            reason = f"{record.pipeline} takes no tail_split; give split_k"
        if reason:
            of_problem.append(reason)
            continue
        proposals = (
            overridden(replace(x, pipeline=record.pipeline), given)
            for x in record.proposals(problem, target, given)
        )
        for config in dict.fromkeys(proposals):
            try:
                valid[record.checked(problem, config, target)] = record
            except UsageError as refusal:
                of_configs.append(str(refusal))
    refusals = of_configs + of_problem
    if not valid:
        raise UsageError(refusals[0])
    valid = {tiling: record for tiling, record in valid.items() if tiling.is_lean} or valid
    if all(x.config.pipeline is Pipeline.LINALG for x in valid):  # say why the others have none
        refusals.sort(key=lambda refusal: f"pipeline={Pipeline.LINALG}" in refusal)
    if len(valid) == 1:
        return Found(list(valid), refusals)
    seconds = {x: record.prediction(x, x.typical).total for x, record in valid.items()}
    return Found(family.ranked(seconds), refusals)


def record_of(family: Family, pipeline: Pipeline, target: Target) -> PipelineRecord:
    offered = {x.pipeline: x for x in family.records if x.exists_on(target)}
    if record := (offered | {UNFUSED.pipeline: UNFUSED}).get(pipeline):
        return record
    raise UsageError(
        f"{target} has no pipeline {pipeline}; the nearest is {next(iter(offered))} "
        f"(it has {', '.join(offered)})"
    )


def overridden(default: Config, given: Config) -> Config:
    fields = given_fields(given)
    return replace(default, **fields) if fields else default
