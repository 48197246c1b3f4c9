"""That the emulator executes the real code, and notices when that code is wrong."""

import re
import shutil
import subprocess

import pytest

import epigemm as eg
from epigemm.compiler.amd.listing import kernels_in
from tests.emulator import Fault
from tests.emulator.cases import on
from tests.emulator.listing import parse_instruction, parse_kernel
from tests.helpers import Operands, assert_right

PROBLEM = eg.Problem(40, 64, 2048, ds=["f16"], epilogue="silu(acc / 64) + d0")
CONFIG = eg.Config(pipeline="compute_v3", tile=(64, 64, 64), split_k=1)


def run_and_compare(artifact):
    make = Operands()
    operands = make((40, 2048)), make((2048, 64), layout="C"), make((40, 64))
    result = eg.load(artifact, device="hip")(*operands)
    assert_right(result, *operands, epilogue=PROBLEM.epilogue)


def edited(artifact, pattern, replacement, occurrence=0):
    """`artifact` with one line of its listing replaced."""
    text = artifact.assembly
    line = list(re.finditer(rf"^\t(?:{pattern}).*$", text, re.MULTILINE))[occurrence]
    text = f"{text[: line.start()]}\t{replacement}{text[line.end() :]}"
    return eg.Artifact.assemble(artifact.vmfb, artifact.description, artifact.mlir, text)


@pytest.fixture
def artifact(emulator, target):
    return eg.compile(PROBLEM, target=target, config=CONFIG)


@pytest.mark.one_in(4)
def test_the_kernel_passes_as_it_is(emulator, artifact):
    run_and_compare(artifact)
    (launch,) = emulator.launches
    products = sum(n for line, n in launch.executed.items() if re.match("v_(mfma|wmma)", line))
    rows, columns, depth = artifact.config.instruction
    assert products * rows * columns * depth == 64 * 64 * 2048


@pytest.mark.parametrize("pattern", ["v_mfma|v_wmma", "buffer_store"], ids=["product", "store"])
@pytest.mark.parametrize("occurrence", [0, -1])
@pytest.mark.one_in(5)
def test_without_a_matrix_instruction_or_a_store_it_is_wrong(artifact, pattern, occurrence):
    with pytest.raises(AssertionError, match="wrong"):
        run_and_compare(edited(artifact, pattern, "s_nop 0", occurrence))


@pytest.mark.parametrize("occurrence", [1, 2], ids=["before the reads", "before the writes"])
def test_without_a_barrier_of_the_loop_it_races(artifact, occurrence):
    with pytest.raises(Fault, match="LDS race"):
        run_and_compare(edited(artifact, "s_barrier$|s_barrier_wait", "s_nop 0", occurrence))


@on("gfx950")
def test_without_the_wait_for_a_direct_load_it_races(emulator, target):
    artifact = eg.compile(
        PROBLEM, target=target, config=eg.Config(pipeline="compute_v4", split_k=1)
    )
    with pytest.raises(Fault, match="a load has yet to land"):
        run_and_compare(edited(artifact, "s_waitcnt vmcnt", "s_nop 0"))


@on("gfx942")
@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("s_endpgm", "v_cos_f32 v0, v0", "unknown opcode v_cos_f32"),
        ("s_endpgm", "s_nop 0\n.Lagain:\n\ts_branch .Lagain", "runaway loop"),
        ("buffer_store", "global_store_dword v[0:1], v0, off", "outside an allocation"),
    ],
)
@pytest.mark.one_in(2)
def test_a_fault_reaches_the_caller_and_spares_the_device(
    emulator, artifact, pattern, replacement, message
):
    emulator.step_limit = 10_000
    with pytest.raises(Fault, match=message):
        run_and_compare(edited(artifact, pattern, replacement))
    run_and_compare(artifact)


@pytest.mark.parametrize("config", [CONFIG, eg.Config(pipeline="memory", split_k=1)], ids=str)
@pytest.mark.one_in(4)
def test_lds_is_read_without_bank_conflicts(emulator, target, config):
    run_and_compare(eg.compile(PROBLEM, target=target, config=config))
    reads = emulator.launches[0].workgroup()[0].events.of("lds_read")
    assert reads
    assert reads.total("conflicts") == 0


@pytest.mark.parametrize(
    "pattern",
    ["s_waitcnt vmcnt|s_wait_loadcnt", "s_waitcnt lgkmcnt|s_wait_dscnt"],
    ids=["for memory", "for LDS"],
)
def test_without_its_waits_it_uses_a_register_too_soon(artifact, pattern):
    listing = re.sub(rf"\t(?:{pattern}).*", "\ts_nop 0", artifact.assembly)
    damaged = eg.Artifact.assemble(artifact.vmfb, artifact.description, artifact.mlir, listing)
    with pytest.raises(Fault, match=r"missing wait|did not wait"):
        run_and_compare(damaged)


@pytest.fixture(scope="module")
def objdump(needs):
    path = shutil.which("llvm-objdump-22")
    needs(path, "llvm-objdump-22")
    return path


def essence(instruction, place_of):
    """What an instruction does, however it is spelled. `place_of` resolves a branch's target."""
    if "branch" in instruction.opcode:
        return instruction.opcode, place_of(instruction.text.split()[1])
    if instruction.opcode == "s_barrier_wait":
        return instruction.operands[0].value & 0xFFFF  # -1 is printed as 0xffff
    if instruction.opcode.startswith("s_wait"):
        return instruction.text.split()
    partner = instruction.partner and essence(instruction.partner, place_of)
    # An offset of zero is printed as 0x0 or as null.
    operands = [x._replace(file="constant") if x.file == "off" else x for x in instruction.operands]
    return instruction.opcode, operands, instruction.modifiers, partner


def without_padding(instructions):
    """The instructions, and for each place among them its place once padding is gone."""
    kept, places = [], []
    for instruction in instructions:
        places.append(len(kept))
        if instruction.text not in ("s_nop 0", "s_code_end"):
            kept.append(instruction)
    return kept, places


def listed(assembly, name):
    kernel = parse_kernel(assembly, name)
    kept, places = without_padding(kernel.instructions)
    return [essence(x, lambda label: places[kernel.labels[label]]) for x in kept]


def disassembled(objdump, code_object, target):
    """The name of its one kernel, and the instructions."""
    flags = ["-d", "--symbolize-operands", *["--mattr=+real-true16"] * target.startswith("gfx1")]
    text = subprocess.check_output([objdump, *flags, code_object], text=True)
    instructions, labels = [], {}
    for line in text.splitlines():
        if label := re.search(r"<(L\d+)>:$", line):
            labels[label[1]] = len(instructions)
        elif line.startswith("\t") and "//" in line:
            instructions.append(parse_instruction(line.partition("//")[0].strip()))
    kept, places = without_padding(instructions)
    name = re.search(r"<(\w+)>:", text)[1]
    return name, [essence(x, lambda label: places[labels[label]]) for x in kept]


@pytest.mark.parametrize(
    ("problem", "config"),
    [(PROBLEM, CONFIG), (eg.Problem(37, 45, 203, a="bf16"), eg.Config(split_k=2))],
    ids=["fused", "ragged and split"],
)
@pytest.mark.one_in(3)
def test_the_listing_is_the_code_objects_disassembly(objdump, tmp_path, target, problem, config):
    artifact = eg.compile(problem, target=target, config=config)
    found = {}
    for start in re.finditer(b"\x7fELF", artifact.vmfb):
        (tmp_path / "kernel.hsaco").write_bytes(artifact.vmfb[start.start() :])
        name, found[name] = disassembled(objdump, tmp_path / "kernel.hsaco", target)
    assert found.keys() == {kernel.name for kernel in kernels_in(artifact.assembly)}
    for name, instructions in found.items():
        assert instructions == listed(artifact.assembly, name)
