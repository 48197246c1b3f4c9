"""The counters of unfinished memory operations, and the rule that a register is waited for.

The interpreter fills a load's registers at once. Whether a kernel waits before it uses them depends
only on the path that a wave takes, so each path is checked once, after the wave has ended.
"""

import collections
import functools
import re

from .chips import Fault
from .opcodes import prepares
from .roles import first_name

_MOST_LOADS = 63  # CDNA holds back an access that would overflow the six bits of vmcnt
_COUNTERS = {
    "vm": ["load"],
    "vs": ["store"],
    "lgkm": ["lds", "scalar"],
    "load": ["load"],
    "store": ["store"],
    "ds": ["lds"],
    "km": ["scalar"],
    "exp": [],
}


@functools.cache
def limits_of(text):
    """The most operations that a wait leaves unfinished on each counter that it names."""
    mnemonic, *_, last = text.split()
    if mnemonic == "s_waitcnt":
        named = [(name, int(n)) for name, n in re.findall(r"(\w+)cnt\((\d+)\)", text)]
    else:  # RDNA names the counters in the opcode, and gives each a byte of the operand
        names = re.findall(r"_(vm|vs|lgkm|load|store|ds|km)cnt", mnemonic)
        named = [(name, int(last, 0) >> 8 * i & 63) for i, name in enumerate(reversed(names))]
    limits = [(counter, n) for name, n in named for counter in _COUNTERS[name]]
    # Scalar loads return in any order, so only a wait for all of them says anything.
    return tuple((counter, n) for counter, n in limits if counter != "scalar" or n == 0)


class Counters(dict):
    """For each counter, something that stands for each unfinished operation, oldest first."""

    def __init__(self):
        super().__init__({x: collections.deque() for x in ("load", "store", "lds", "scalar")})

    def wait(self, limits):
        """Removes and returns those that are then known to have finished."""
        finished = []
        for counter, limit in limits:
            queue = self[counter]
            while len(queue) > limit:
                finished.append(queue.popleft())
        return finished


@prepares(r"s_waitcnt(?:_(?:vm|vs|lgkm)cnt)?|s_wait(?:_(?:load|store|ds|km)cnt)+")
def wait(chip, instruction):
    """An operation whose end has an effect left a function on the wave's counter."""
    limits = limits_of(instruction.text)

    def step(wave):
        for operation in wave.counters.wait(limits):
            if callable(operation):
                operation()

    return step


def check_registers(chip, roles):
    """Refuses a path on which a register is read or written while a load may yet fill it."""
    counters, awaited = Counters(), 0
    for role in roles:
        if role.kind == "wait":
            counters.wait(limits_of(role.instruction.text))
            awaited = 0
            for queue in counters.values():
                for load in queue:
                    awaited |= load.writes
            continue
        if awaited & (role.reads | role.writes):
            _check_use(chip, counters, role)
        if role.counter:
            counters[role.counter].append(role)
            awaited |= role.writes
            if chip.cdna:
                counters.wait([("load", _MOST_LOADS)])


def _check_use(chip, counters, role):
    # One load may follow another into a register if the two write in order. RDNA 4's do not.
    in_order = role.counter == "lds" or (role.counter == "load" and chip.generation < 12)
    for counter, queue in counters.items():
        used = role.reads | (0 if in_order and counter == role.counter else role.writes)
        for load in queue:
            if clash := load.writes & used:
                raise Fault(
                    f"missing wait: {first_name(clash)} is used before "
                    f"`{load.instruction.text}` has filled it\n  at `{role.instruction.text}`"
                )
