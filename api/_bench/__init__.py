"""`epigemm bench`: our kernels beside their peers, on the same inputs in the same run."""

from pathlib import Path

# Each suite is a shapes file. A row with an open size is timed at a list of values for that size.
SUITES = {
    "fixed": Path(__file__).with_name("suite.csv"),
    "serving": Path(__file__).with_name("serving.csv"),
    "wgrad": Path(__file__).with_name("wgrad.csv"),
    "gated": Path(__file__).with_name("gated.csv"),
    "wide": Path(__file__).with_name("wide.csv"),
    "fp8": Path(__file__).with_name("fp8.csv"),
    "4bit": Path(__file__).with_name("4bit.csv"),
    "8bit": Path(__file__).with_name("8bit.csv"),
}
SUITE = SUITES["fixed"]
QUANTIZED_PEERS = ("deepgemm", "humming", "int4pack", "dequantized")  # and "blaslt"
