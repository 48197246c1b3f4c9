"""When one workgroup may use what another wrote in the same launch.

This follows the code sequences of LLVM's AMDGPU memory model, at agent (device) scope:

    release   Wait for the stores. On gfx942 and gfx950, whose chiplets have an L2 cache each, also
              `buffer_wbl2 sc1` and wait for that, unless the stores were `sc1`. Then an atomic.
    acquire   An atomic on the same address, and a wait for its result. Then invalidate the caches,
              unless the loads are coherent ones.

A barrier hands on what each wave knows, so one wave may do the atomic for its workgroup. This is
stricter than LLVM in one respect: a wave's own wait must cover its stores before that barrier.

Workgroups run one after another, so the data is always there. What is checked is that the hardware
would promise it. Knowledge is kept in clocks: a clock maps a wave and a counter to the number of
the last access that is covered.
"""

from dataclasses import dataclass, field

from .chips import Fault
from .opcodes import executes
from .roles import registers

_WRITTEN_BACK = "written back"  # stands in a clock's key where a counter would
_DEVICE_SCOPES = "SCOPE_DEV", "SCOPE_SYS"


@dataclass
class Knowledge:
    """One wave's clocks. Each of the last three is a part of the one before it."""

    finished: dict = field(default_factory=dict)  # its own workgroup's accesses
    observed: dict = field(default_factory=dict)  # other workgroups' releases
    invalidated: dict = field(default_factory=dict)  # since then, in the caches that CUs share
    acquired: dict = field(default_factory=dict)  # and in its own CU's


def _joined(*clocks):
    first, *others = {id(clock): clock for clock in clocks}.values()
    result = dict(first) if others else first
    for clock in others:
        for key, number in clock.items():
            if number > result.get(key, 0):
                result[key] = number
    return result


def is_coherent(chip, instruction):
    """Whether an access goes past every cache that the device's workgroups do not all share."""
    modifiers = instruction.modifiers
    if chip.generation == 12:
        return modifiers.get("scope") in _DEVICE_SCOPES
    return "_atomic_" in instruction.opcode or ("sc1" if chip.cdna > 2 else "glc") in modifiers


class Coherence:
    def __init__(self, chip, has_atomics):
        self.chip = chip
        self.log = [None]  # the wave and the transfer of each access, by its number
        self._has_atomics = has_atomics  # without any, no clock could reach another workgroup
        self._released = {}  # an atomic's address -> a clock

    def record(self, wave, transfer):
        self.log.append((wave.name, wave.knows, transfer))
        return len(self.log) - 1

    def finishing(self, wave, transfer, number, *addresses):
        """The function to call once the wave has waited for an access."""
        if not self._has_atomics:
            return None
        observes = transfer.is_coherent and transfer.gives_a_value
        seen = [self._released[x] for x in addresses if observes and x in self._released]

        def finish():
            wave.knows.finished[wave.name, transfer.counter] = number
            wave.knows.observed = _joined(wave.knows.observed, *seen)

        return finish

    def release(self, wave, number, address):
        """An atomic passes on all that its wave knows, and all that earlier ones there did."""
        earlier, itself = self._released.get(address, {}), {number: number}
        self._released[address] = _joined(earlier, wave.knows.finished, wave.knows.observed, itself)

    def writing_back(self, wave):
        """A write-back covers its wave's earlier stores, and those that it knows are finished."""
        finished = wave.knows.finished
        covered = {
            (name, _WRITTEN_BACK): n for (name, what), n in finished.items() if what == "load"
        }
        covered[wave.name, _WRITTEN_BACK] = len(self.log) - 1

        def finish():
            wave.knows.finished = _joined(wave.knows.finished, covered)

        return finish

    def barrier(self, waves):
        if not self._has_atomics:
            return
        # An RDNA workgroup spans two CUs, so there each wave invalidates its own first cache.
        for name in ["finished", "observed", "invalidated", *["acquired"] * bool(self.chip.cdna)]:
            clock = _joined(*(getattr(wave.knows, name) for wave in waves))
            for wave in waves:
                setattr(wave.knows, name, dict(clock) if name == "finished" else clock)

    def judge(self, number, rival):
        """Refuses an access that is not ordered after `rival`, an earlier workgroup's."""
        (_, knows, second), (other, _, first) = self.log[number], self.log[rival]
        kinds = {first.kind, second.kind}
        if first.is_coherent and second.is_coherent and kinds in ({"atomic"}, {"atomic", "load"}):
            return
        stays_in_l2 = self.chip.cdna > 2 and first.kind == "store" and not first.is_coherent
        key = other, _WRITTEN_BACK if stays_in_l2 else first.counter

        def covers(clock):
            return rival in clock or clock.get(key, 0) >= rival

        is_cached = second.gives_a_value and not second.is_coherent
        if second.kind == "scalar_load":
            lack = "the scalar cache is not coherent"
        elif covers(knows.acquired if is_cached else knows.observed):
            return
        elif covers(knows.observed):
            lack = "the acquire lacks an invalidation of the caches, after the atomic's wait"
        elif any(map(covers, self._released.values())):
            lack = "there is no acquire: no atomic on the release's address has been waited for"
        else:
            steps = "a write-back of L2 and a wait" if stays_in_l2 else "a wait"
            lack = f"there is no release: that needs {steps}, and then an atomic"
        group, wave = other
        raise Fault(
            f"race between workgroups: `{first.text}` in workgroup {group}, wave {wave}, "
            f"touched the same bytes, and {lack}"
        )


@executes("buffer_wbl2|global_wb", "sc0 sc1 scope")
def write_back(wave, instruction):
    finish = wave.memory.coherence.writing_back(wave) if "sc1" in instruction.modifiers else None
    wave.counters["load" if wave.chip.cdna else "store"].append(finish)


@executes("buffer_(inv|invl2|wbinvl1|wbinvl1_vol|gl0_inv|gl1_inv)", "sc0 sc1")
def invalidate(wave, instruction, name):
    is_whole = name.startswith("wbinvl1") or (name == "inv" and "sc1" in instruction.modifiers)
    if is_whole or name == "gl1_inv":
        wave.knows.invalidated = wave.knows.observed
    if is_whole or name == "gl0_inv":
        wave.knows.acquired = wave.knows.invalidated


@executes("global_inv", "scope")
def invalidate_to_scope(wave, instruction):
    if instruction.modifiers.get("scope") in _DEVICE_SCOPES:
        wave.knows.invalidated = wave.knows.observed
    if "scope" in instruction.modifiers:
        wave.knows.acquired = wave.knows.invalidated
    wave.counters["load"].append(None)


def check_polling(chip, roles, successors):
    """Refuses a loop that does nothing but read one address coherently.

    It waits for another workgroup, which may not have started and may be unable to until this one
    ends. The code is refused whether or not this launch's order would make it spin.
    """
    for place, role in enumerate(roles):
        instruction = role.instruction
        if role.kind not in ("load", "atomic") or not is_coherent(chip, instruction):
            continue
        inputs = role.reads  # a compare-and-swap that retries with new data waits for nobody
        if role.kind == "atomic" and role.writes and "cmpswap" not in instruction.opcode:
            inputs &= ~registers(instruction.operands[2 * ("global" in instruction.opcode)])
        reached, frontier = set(), successors(place) if role.writes else []
        while frontier:
            if (i := frontier.pop()) == place:
                raise Fault(f"a workgroup waits for another: it polls with `{instruction.text}`")
            if i not in reached and roles[i].kind not in ("store", "matrix"):
                reached.add(i)
                frontier += [] if roles[i].writes & inputs else successors(i)
