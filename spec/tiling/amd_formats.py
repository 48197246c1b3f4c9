"""How `scheduled` and `decode` multiply each combination of types, and which ones they lack."""

from enum import Enum, auto

from epigemm.spec.dtypes import BF16, E2M1, E8M0, F16, DType
from epigemm.spec.problem import Problem
from epigemm.spec.quantization import WHOLE
from epigemm.spec.signature import Parameter
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.amd import LOAD_BYTES

MX_BLOCK, MX_INSTRUCTION = 32, (16, 16, 128)
_LEAST_BLOCK, _HALF_STEP = 16, 64  # in codes


class Form(Enum):
    """What happens to A and B between memory and the matrix instruction."""

    PLAIN = auto()  # nothing
    WIDENED = auto()  # narrow elements or codes become 16-bit floats, with their scales applied
    SCALED = auto()  # 8-bit codes are multiplied as they are, and the sums are scaled in f32
    MICROSCALED = auto()  # the instruction takes the codes and their e8m0 scales


def form_of(problem: Problem, target: AmdGpu) -> Form:
    factors = problem.signature.a, problem.signature.b
    if problem.product_type in (F16, BF16):
        is_plain = all(x.dtype is problem.product_type for x in factors)
        return Form.PLAIN if is_plain else Form.WIDENED
    if not problem.is_quantized:
        return Form.PLAIN
    is_mx = target.microscaling and all(
        x.operand.scale_dtype == E8M0.name
        and x.dtype in (E2M1, *target.fp8)
        and not x.operand.tensor_scale
        for x in factors
    )
    return Form.MICROSCALED if is_mx else Form.SCALED


def operand_type(problem: Problem, target: AmdGpu) -> DType:
    """The type that the matrix instruction takes."""
    takes_codes = form_of(problem, target) in (Form.SCALED, Form.MICROSCALED)
    return problem.signature.a.dtype if takes_codes else problem.product_type


def instruction_for(problem: Problem, target: AmdGpu) -> tuple[int, ...] | None:
    """The deepest 16x16 one. The 32x32 ones draw more power, which lowers the clock."""
    if form_of(problem, target) is Form.MICROSCALED:
        return MX_INSTRUCTION
    dtype = operand_type(problem, target)
    shapes = (x.shape for x in target.instructions_for(dtype) if x.shape[0] == 16)
    return max(shapes, default=None) if dtype.bits <= 16 else None


def may_keep_codes(problem: Problem, target: AmdGpu) -> bool:
    """Whether B can pass through LDS as it is stored, to be widened after that."""
    a, b = problem.signature.a, problem.signature.b
    is_widened = form_of(problem, target) is Form.WIDENED
    return is_widened and a.dtype is problem.product_type and b.inner_axis == "k"


def needs_whole_loads(problem: Problem, factor: Parameter) -> bool:
    """Whether its lines must be multiples of 16 bytes, so that no load is partly past an edge."""
    return bool(factor.operand.block) or factor.name == problem.gathered


def requirement(problem: Problem, target: AmdGpu) -> str | None:
    """What these pipelines need of A and B that the problem lacks, if there is anything."""
    form, factors = form_of(problem, target), (problem.signature.a, problem.signature.b)
    least = _LEAST_BLOCK
    if form in (Form.SCALED, Form.MICROSCALED):
        instruction = instruction_for(problem, target)
        if not instruction or factors[0].dtype is not factors[1].dtype:
            return "a 16-bit float beside quantised codes, or one type that the matrix cores take"
        if problem.layouts[:2] != "RC" or problem.is_summed:
            return "one row-major A and a column-major B, if neither is a 16-bit float"
        if any(x.operand.zeros for x in factors):
            return "a 16-bit float beside codes with zero points"
        least = MX_BLOCK if form is Form.MICROSCALED else max(instruction[2], _HALF_STEP)
    for x in factors:
        load, axis, block = x.dtype.count_in(LOAD_BYTES), x.inner_axis, x.operand.block
        if needs_whole_loads(problem, x) and not problem.is_multiple(axis, load):
            return f"{axis.upper()} to be a multiple of {load}, for this {x.role.name}"
        if x.name == problem.gathered and form is not Form.PLAIN and x.dtype.bits < 16:
            return f"a gathered {x.role.name} to have 16 bits, beside another type or codes"
        if block and (length := block[x.operand.layout == "R"]) != WHOLE and length % least:
            return f"the blocks of {x.role.name} to be a multiple of {least} along {axis.upper()}"
        if block and problem.groups and axis == "m":
            return "a quantised A to be row-major, with groups"
    return None
