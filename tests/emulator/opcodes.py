"""The registry that maps an opcode to the function that executes it."""

import functools
import re

from .chips import Fault

_HANDLERS = []  # (pattern, a function that gives the step, the modifiers that it understands)


def prepares(pattern, modifiers=""):
    """Registers `function(chip, instruction, *groups)` for the opcodes that match `pattern`.

    It returns the step: a function of a wave, or None if there is nothing to do. Common
    instructions are worth this form, in which their operands are looked at only once.
    """

    def register(function):
        _HANDLERS.append((re.compile(pattern), function, frozenset(modifiers.split())))
        return function

    return register


def executes(pattern, modifiers=""):
    """Registers `function(wave, instruction, *groups)` for the opcodes that match `pattern`."""

    def register(function):
        @prepares(pattern, modifiers)
        def prepare(chip, instruction, *groups):
            return lambda wave: function(wave, instruction, *groups)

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


def decode(instruction, chip):
    """The function of a wave that executes `instruction`. Nothing unknown gets through."""
    found = _look_up(instruction.opcode)
    if found is None:
        raise Fault(f"unknown opcode {instruction.opcode}: {instruction.text}")
    prepare, groups, understood = found
    if unknown := instruction.modifiers.keys() - understood:
        raise Fault(f"unknown modifier or operand {min(unknown)}: {instruction.text}")
    step = prepare(chip, instruction, *groups)
    if instruction.partner is None:
        return step
    partner = decode(instruction.partner, chip)
    target = instruction.operands[0].index
    if all(x.file != "v" or x.index != target for x in instruction.partner.operands):
        return lambda wave: (step(wave), partner(wave))[1]

    def dual_issue(wave):
        """Both halves read their sources before either writes."""
        before = wave.vgprs[target].copy()
        step(wave)
        result, wave.vgprs[target] = wave.vgprs[target].copy(), before
        partner(wave)
        wave.vgprs[target] = result

    return dual_issue
