"""What a launch did, wave by wave, for tests of a kernel's schedule."""

import collections
import itertools
from dataclasses import dataclass, field
from functools import cached_property

from .matrix import passes
from .program import Program
from .roles import is_direct, is_nontemporal
from .waits import Counters, limits_of

_GLOBAL = ("load", "store", "atomic")


@dataclass(slots=True)
class Event:
    """One instruction, on one occasion."""

    text: str
    opcode: str  # in CDNA's spelling
    kind: str  # see `roles`
    turn: int  # the barriers that the wave has passed
    width: int = 0  # the bytes that a lane moves, in each half of a ds_read2 or ds_write2
    cycles: int = 0  # of LDS, with the conflicts, or of CDNA's matrix core
    conflicts: int = 0  # the LDS cycles that are lost to them

    # These are for global memory.
    argument: int | None = None  # the place of the tensor's pointer among the kernel's pointers
    bytes: int = 0  # that the wave moved, without inactive lanes and those past a descriptor's end
    is_nontemporal: bool = False
    is_direct: bool = False
    in_flight: tuple = field(default=(), repr=False)  # the unfinished loads, once it is issued
    products_until_wait: int | None = None  # the matrix instructions; None if no wait covers it


class Events(list):
    """A run of one wave's events."""

    def of(self, *kinds, **fields):
        """Those of any of `kinds`, or of any kind if none is given, that have these values."""
        return Events(
            event
            for event in self
            if (not kinds or event.kind in kinds)
            and all(getattr(event, name) == value for name, value in fields.items())
        )

    def total(self, name):
        return sum(getattr(event, name) for event in self)

    def values(self, name):
        return {getattr(event, name) for event in self}

    def mix(self):
        return collections.Counter(event.kind for event in self)

    def turns(self):
        """The events from one barrier to the next, by the number of barriers before them."""
        return {turn: Events(run) for turn, run in itertools.groupby(self, lambda x: x.turn)}


@dataclass(repr=False)
class Trace:
    """One wave's run. Its events are worked out when they are first asked for."""

    program: Program
    pointers: list[int]  # the kernel's
    group: tuple[int, int, int]
    wave: int
    path: list[int]  # the start of each block that it ran
    moved: list[tuple]  # the lowest address and the bytes of each access to global memory
    conflicts: list[int]  # of each access to LDS

    @cached_property
    def events(self):
        events, counters, turn, products = Events(), Counters(), 0, 0
        moved, conflicts = iter(self.moved), iter(self.conflicts)
        for role in self.program.roles_along(self.path):
            instruction = role.instruction
            event = Event(instruction.text, instruction.opcode, role.kind, turn)
            events.append(event)
            if transfer := getattr(self.program.steps[instruction], "transfer", None):
                event.width = transfer.size
            if role.counter:
                counters[role.counter].append((event, products))

            if role.kind in _GLOBAL:
                self._describe(event, instruction, *next(moved))
                event.in_flight = Events(x for x, _ in counters["load"] if x.kind == "load")
            elif role.kind in ("lds_read", "lds_write"):
                event.conflicts = next(conflicts)
                event.cycles = transfer.cycles + event.conflicts
            elif role.kind == "wait":
                for finished, products_before in counters.wait(limits_of(instruction.text)):
                    finished.products_until_wait = products - products_before
            elif role.kind == "matrix":
                products += 1
                event.cycles = (
                    4 * passes(self.program.chip, instruction) * bool(self.program.chip.cdna)
                )
            turn += role.kind == "barrier"
        return events

    def _describe(self, event, instruction, address, size):
        if address is None:  # gfx90a reaches its scratch through a buffer descriptor
            event.kind = "scratch"
            return
        below = [pointer for pointer in self.pointers if pointer <= address]
        event.argument = self.pointers.index(max(below)) if below else None
        event.bytes, event.is_direct = size, is_direct(instruction)
        event.is_nontemporal = is_nontemporal(instruction)

    @cached_property
    def steps(self):
        """The main loop's iterations, each from its first matrix instruction's block to the next's.

        So a loop that ran n times gives n - 1, and each begins where the listing's may not.
        """
        blocks = self.program.blocks
        multiplying = {
            x for x in set(self.path) if any(r.kind == "matrix" for r in blocks[x].roles)
        }
        visits = collections.Counter(start for start in self.path if start in multiplying)
        head = max(visits, key=visits.get, default=None)
        places = itertools.accumulate((len(blocks[start].roles) for start in self.path), initial=0)
        cuts = [place for start, place in zip(self.path, places, strict=False) if start == head]
        return [Events(self.events[start:end]) for start, end in itertools.pairwise(cuts)]


@dataclass
class Launch:
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    traces: list[Trace] = field(repr=False)  # of every wave, with the workgroups as they ran

    def workgroup(self, group=(0, 0, 0)):
        """The traces of its waves."""
        return [trace for trace in self.traces if trace.group == group]

    @property
    def conflicts(self):
        """The LDS cycles that all waves together lost to bank conflicts."""
        return sum(sum(trace.conflicts) for trace in self.traces)

    @property
    def bytes_stored(self):
        """To global memory."""
        return sum(trace.events.of("store").total("bytes") for trace in self.traces)

    @property
    def executed(self):
        """How often each line of the listing ran, over all waves."""
        roles = (role for x in self.traces for role in x.program.roles_along(x.path))
        return collections.Counter(role.instruction.text for role in roles)
