"""Runs work in a child process with deadlines, so that a crash or a hang is only a result.

The child is forked. That is safe because the doctor's own process opens no device and starts no
thread, and it lets the child inherit the kernels.
"""

import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, Self, TypeVar

from epigemm.spec.errors import Error

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_SECONDS_TO_DIE = 1.0
_LONGEST_MESSAGE = 1000


class ChildFailure(Exception):
    """The child raised an exception, crashed or hung. The message is one line."""


@dataclass(frozen=True)
class Limits:
    """How long to wait for a child, in seconds."""

    to_start: float
    for_each: float
    deadline: float  # by time.monotonic(); no wait goes past it


def answers(
    start: Callable[[Sequence[Item]], Iterator[Answer]], items: Sequence[Item], limits: Limits
) -> Iterator[Answer | ChildFailure]:
    """One answer for each item, from the iterator that `start(items)` returns in a child.

    A GPU context does not survive a fault, so after a failure a new child takes the other items.
    """
    while items:
        with Child(partial(start, items), limits.deadline) as child:
            try:
                child.receive(limits.to_start)
            except ChildFailure as failure:
                yield from [failure] * len(items)
                return
            try:
                while items:
                    items = items[1:]
                    yield child.receive(limits.for_each)
            except ChildFailure as failure:
                yield failure


class Child:
    """A forked process that calls `start`, sends None, and then sends each value it yields."""

    def __init__(self, start: Callable[[], Iterator[Any]], deadline: float) -> None:
        self._deadline = deadline
        # A driver prints its reason before it aborts. Also, a child that is stuck in the kernel's
        # driver must not hold our stdout open, or `epigemm doctor | tee` would never end.
        self._output = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._pipe, theirs = Pipe(duplex=False)
        sys.stdout.flush()
        sys.stderr.flush()
        self._pid = os.fork()
        if not self._pid:
            self._pipe.close()
            _serve(start, theirs, self._output.fileno())
        theirs.close()
        os.setpgid(self._pid, self._pid)  # so that its compilers can be ended with it
        self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        sys.stderr.write(self._printed())
        self._pipe.close()
        self._output.close()

    def receive(self, patience: float) -> Any:
        left = self._deadline - time.monotonic()
        if not self._pipe.poll(max(min(patience, left), 0)):
            self._end()
            raise ChildFailure(
                f"hung: no answer in {patience:.0f} s"
                if patience <= left
                else "not finished when the time ran out; -timeout allows more"
            )
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            code = self._end()
            cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            last_lines = self._printed().strip().splitlines()[-1:]
            message = ": ".join([f"crashed with {cause}", *last_lines])
            raise ChildFailure(one_line(message)) from None
        if isinstance(answer, ChildFailure):
            raise answer
        return answer

    def _end(self) -> int:
        """Kills the child and returns its exit code. One stuck in a driver may survive SIGKILL."""
        if not self._has_ended:
            self._has_ended = True
            os.killpg(self._pid, signal.SIGKILL)
            give_up = time.monotonic() + _SECONDS_TO_DIE
            while time.monotonic() < give_up:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
                if pid:
                    return os.waitstatus_to_exitcode(status)
                time.sleep(0.01)
        return -signal.SIGKILL

    def _printed(self) -> str:
        self._output.seek(0)
        return self._output.read()


def _serve(start: Callable[[], Iterator[Any]], pipe: Connection, output: int) -> NoReturn:
    try:
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        values = start()
        pipe.send(None)
        for value in values:
            pipe.send(value)
    except Exception as error:
        if not isinstance(error, Error):
            traceback.print_exc()
        with suppress(OSError):
            pipe.send(ChildFailure(one_line(f"{type(error).__name__}: {error}")))
    finally:
        os._exit(0)  # the parent's exit handlers are not ours to run


def one_line(message: object) -> str:
    return " ".join(str(message).split())[:_LONGEST_MESSAGE]
