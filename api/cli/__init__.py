"""The command line."""

import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from epigemm.cli.shell import guarded
from epigemm.spec.errors import not_one_of

# Each is the module of that name in this package, which has `main(arguments) -> exit code`.
COMMANDS = {
    "run": "time and validate one problem",
    "compile": "build a kernel or a library, for any target",
    "explain": "show which config a problem gets, and why",
    "tune": "measure the candidates on a device, and store the best",
    "bench": "compare with the other libraries that are installed",
    "devices": "list the devices, and why any is missing",
    "doctor": "check each pipeline on this machine, and print a report",
    "cache": "show or empty the cache of kernels",
}


def main(arguments: Sequence[str] | None = None) -> int:
    return guarded("epigemm", _dispatch, sys.argv[1:] if arguments is None else arguments)


def _dispatch(arguments: Sequence[str]) -> int:
    command = arguments[0] if arguments else "--help"
    if command in COMMANDS:
        return int(import_module(f"{__name__}.{command}").main(arguments[1:]))
    if command.lstrip("-") == "version":
        print(f"epigemm {metadata.version('epigemm')}")
    elif command.lstrip("-") in ("h", "help", "?"):
        print("usage: epigemm COMMAND [flags]\n\nE = f(A @ B, D0, ..., Dn) in one kernel.\n")
        for name, summary in COMMANDS.items():
            print(f"  {name:10}{summary}")
        print("\nepigemm COMMAND --help lists a command's flags.")
    else:
        raise not_one_of("the command", command, COMMANDS)
    return 0
