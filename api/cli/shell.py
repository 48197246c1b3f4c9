"""What the commands share: exit codes, error messages and the choice of device."""

import io
import logging
import os
import sys
from collections.abc import Callable, Sequence

from epigemm._progress import note
from epigemm.runtime.devices import Device, best_device, open_device
from epigemm.spec.errors import Error, UnavailableError, UsageError, UsageTypeError, not_one_of

WRONG, BAD_USAGE, UNAVAILABLE, INTERRUPTED = 1, 2, 3, 130

_LOG_LEVELS = ("debug", "info", "warning", "error")


def guarded(program: str, command: Callable[[Sequence[str]], int], arguments: Sequence[str]) -> int:
    """Runs a command. Whatever it refuses becomes one line on stderr and an exit code."""

    def fail(code: int, message: object) -> int:
        print(f"{program}: error: {' '.join(str(message).splitlines())}", file=sys.stderr)
        return code

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot show
    try:
        level = os.environ.get("EPIGEMM_LOG", "").lower() or "warning"
        if level not in _LOG_LEVELS:
            raise not_one_of("EPIGEMM_LOG", level, _LOG_LEVELS)
        logging.basicConfig(format=f"{program}: %(message)s")
        logging.getLogger("epigemm").setLevel(level.upper())
        return command(arguments)
    except SystemExit as stop:  # after --help
        return int(stop.code or 0)
    except (UsageError, UsageTypeError) as error:
        return fail(BAD_USAGE, error)
    except UnavailableError as error:
        return fail(UNAVAILABLE, error)
    except Error as error:
        return fail(WRONG, error)
    except MemoryError as error:
        return fail(UNAVAILABLE, f"the problem does not fit in memory: {error}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting complains too
        return WRONG
    except OSError as error:
        return fail(BAD_USAGE, f"{error.filename}: {error.strerror}" if error.filename else error)
    except KeyboardInterrupt:
        return fail(INTERRUPTED, "interrupted")


def chosen_device(name: str | None) -> Device:
    """The device that was asked for, else the best one, which is then named on stderr."""
    if name := name or os.environ.get("EPIGEMM_DEVICE"):
        return open_device(name)
    device = best_device()
    note(f"Using {device.name}: {device.target}, {device.product}")
    return device
