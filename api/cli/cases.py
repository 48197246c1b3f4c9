"""The flags that describe a problem and its config."""

import argparse
from collections.abc import Mapping

from epigemm._cases import Case
from epigemm._shapes.fields import FIELDS as FIELDS


def given_problem_fields(options: argparse.Namespace) -> Mapping[str, str]:
    return {k: v for k, v in vars(options).items() if k in FIELDS and v is not None}


def case_of(options: argparse.Namespace) -> Case:
    return Case.read(given_problem_fields(options))
