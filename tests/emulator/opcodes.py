"""The registry that maps an opcode to the function that executes it."""

import functools
import re

from .chips import Fault

_HANDLERS = []  # (pattern, function, the modifiers that it understands)


def executes(pattern, modifiers=""):
    """Registers `function(wave, instruction, *groups)` for the opcodes that match `pattern`."""

    def register(function):
        _HANDLERS.append((re.compile(pattern), function, frozenset(modifiers.split())))
        return function

    return register


def one_of(names):
    """A pattern with one group, for the keys of a table."""
    return f"({'|'.join(names)})"


@functools.cache
def _look_up(opcode):
    for pattern, function, modifiers in _HANDLERS:
        if match := pattern.fullmatch(opcode):
            return function, match.groups(), modifiers
    return None


def decode(instruction):
    """The function of a wave that executes `instruction`. Nothing unknown gets through."""
    found = _look_up(instruction.opcode)
    if found is None:
        raise Fault(f"unknown opcode {instruction.opcode}: {instruction.text}")
    function, groups, understood = found
    if unknown := instruction.modifiers.keys() - understood:
        raise Fault(f"unknown modifier or operand {min(unknown)}: {instruction.text}")

    def step(wave):
        return function(wave, instruction, *groups)

    if instruction.partner is None:
        return step
    partner = decode(instruction.partner)
    target = instruction.operands[0].index

    def dual_issue(wave):
        """Both halves read their sources before either writes."""
        before = wave.vgprs[target].copy()
        step(wave)
        result, wave.vgprs[target] = wave.vgprs[target].copy(), before
        partner(wave)
        wave.vgprs[target] = result

    return dual_issue
