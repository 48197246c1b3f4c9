"""`epigemm bench`: our kernels beside their peers, on the same inputs in the same run."""

from pathlib import Path

SUITE = Path(__file__).with_name("suite.csv")
