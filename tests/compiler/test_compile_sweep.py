"""Problems of real models' sizes compile for every target with no config given. Nothing is run.

Small problems get small tiles, so only these sizes reach the configs that users get.
"""

import random

import pytest

import epigemm as eg
from epigemm.spec.targets import target_named
from epigemm.spec.targets.cpu import CPU_LEVELS
from epigemm.spec.tiling.hopper_feeds import operand_types
from tests.emulator.cases import PIPELINES, slow_unless

CPUS = [*(f"cpu:{level}" for level in CPU_LEVELS), "cpu:x86-64-v4+avx512bf16+avx512vnni"]
TARGETS = [*PIPELINES, "sm_80", "sm_90", *CPUS, *PIPELINES]  # the cases take them in turn
CASES, QUICK_CASES = 2000, len(TARGETS)

WIDTHS = [768, 1024, 1280, 1600, 2048, 2304, 2880, 3072, 3584, 4096, 5120, 8192, 11008, 14336]
VOCABULARIES = [30522, 32000, 50257, 128256, 151936]
TOKENS = [1, 2, 7, 16, 33, 64, 100, 128, 197, 512, 777, 1024, 2048, 3000, 4096, 8191, 8192, 16384]
RUN_TIME_TOKENS = [None, range(17), range(17, 129), range(129, 1025), range(1025, 2**20)]

# The types of A and B, and those that E may have. The common ones are listed more than once.
TYPES = [
    *[("f16", "f16", ["f16", "f16", "f16", "f32"])] * 4,
    *[("bf16", "bf16", ["bf16", "bf16", "bf16", "f32"])] * 4,
    ("f32", "f32", ["f32"]),
    ("f64", "f64", ["f64"]),
    ("i8", "i8", ["i32", "i8", "bf16"]),
    ("i32", "i32", ["i32"]),
    ("fp8", "fp8", ["bf16", "f16", "fp8"]),
    ("bf8", "fp8", ["bf16", "f32", "bf8"]),
    ("bf16", "i8", ["bf16"]),
]
# Each epilogue comes with the axes that its Ds vary along.
EPILOGUES = [
    *[("acc", [])] * 3,
    ("acc + d0", ["n"]),
    ("relu(acc + d0)", ["n"]),
    ("gelu(acc + d0)", ["n"]),
    ("gelu_tanh(acc + d0)", ["n"]),
    ("acc + d0 + d1", ["n", "mn"]),
    ("silu(acc) * d0", ["mn"]),
    ("acc * d0 * d1", ["mn", "mn"]),
    ("acc * d0 * d1 + d2", ["m", "n", "n"]),
    ("d0 * acc + d1 * d2", ["", "", "mn"]),
    ("30 * tanh(acc / 30)", []),
    ("(gelu(acc + d0), acc + d0)", ["n"]),
]
REDUCTIONS = [
    ("(acc + d0, sum((acc + d0) * (acc + d0), axis=-1))", ["mn"]),
    ("(acc, max(abs(acc)))", []),
    ("(acc * d0, sum(acc * d0, axis=-2))", ["mn"]),
]


def problem_of(number, target):
    pick = random.Random(number).choice
    tokens, sizes = pick(TOKENS), {}
    m, n, k = pick([tokens, tokens, pick(RUN_TIME_TOKENS)]), pick(WIDTHS), pick(WIDTHS)
    use = pick(["layer"] * 4 + ["weight gradient"] * 2 + ["head", "batch", "groups", "reduction"])
    if use == "weight gradient":
        m, k = pick([k, k, k, pick(VOCABULARIES)]), tokens
    elif use == "head":
        n, k = pick([(pick(VOCABULARIES), k), (n, pick(VOCABULARIES))])
    elif use == "batch":  # attention's two products
        head, sizes["batch"] = pick([64, 80, 128]), pick([2, 12, 32])
        m, (n, k) = pick([1, tokens]), pick([(tokens, head), (head, tokens)])
    elif use == "groups":
        sizes["groups"] = pick([8, 64, 256])

    has_fp8 = bool(target_named(target).fp8)
    a, b, outputs = pick([types for types in TYPES if has_fp8 or types[1] != "fp8"])
    e = pick(outputs)
    epilogue, axes = pick(REDUCTIONS if use == "reduction" else EPILOGUES)
    side = e if e in ("f16", "bf16", "f32", "f64") else "f32"
    ds = [eg.Operand(side, pick("RRC"), axes=x) for x in axes]
    a, b, e = eg.Operand(a, pick("RC")), eg.Operand(b, pick("RC")), eg.Operand(e, pick("RRC"))
    if use == "reduction":
        e = [e, "f64" if side == "f64" else "f32"]
    return eg.Problem(m, n, k, a=a, b=b, ds=ds, e=e, epilogue=epilogue, **sizes)


def has_matrix_instruction(problem, target):
    if target.driver == "cuda":
        dtype = target.linalg_operand_type(problem.product_type)
        return bool(target.instructions_for(dtype) or (target.has_wgmma and operand_types(problem)))
    return target.driver == "hip" and bool(target.instructions_for(problem.product_type))


def assert_compiles_well(problem, target):
    artifact = eg.compile(problem, target=target)
    problem, resources, report = artifact.problem, artifact.resources, (problem, artifact.config)
    assert artifact.config.pipeline != "unfused", report
    assert not resources.scratch_bytes, report
    multiplies = problem.k and problem.epilogue.uses("acc")
    if multiplies and has_matrix_instruction(problem, target_named(target)):
        assert any(name in (resources.instruction or "") for name in ("mfma", "mma")), report


def case(number):
    target = TARGETS[number % len(TARGETS)]
    return slow_unless(number < QUICK_CASES, number, target, id=f"{number:04}-{target}")


@pytest.mark.one_in(4)
@pytest.mark.parametrize(("number", "target"), [case(number) for number in range(CASES)])
def test_a_problem_of_a_real_size_compiles(number, target):
    assert_compiles_well(problem_of(number, target), target)
