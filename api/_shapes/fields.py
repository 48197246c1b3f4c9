"""The fields that describe a problem and its config, as flags and as a shapes file's columns."""

from collections.abc import Iterator
from contextlib import contextmanager

from epigemm.spec.errors import UsageError, UsageTypeError

FIELDS = {
    "m": "rows of A and E (3840); this and any other size or stride may be *, 1..64 or 8..4096/8",
    "n": "columns of B and E (4096)",
    "k": "columns of A and rows of B (4096)",
    "a_layout": "R for row-major or C for column-major (R)",
    "b_layout": "layout of B (C)",
    "ds_layout": "layout of the Ds (R)",
    "e_layout": "layout of the outputs (R)",
    "stride_a": "leading stride in elements (0, which is packed)",
    "stride_b": "leading stride of B (0)",
    "stride_ds": "leading stride of the Ds (0)",
    "stride_e": "leading stride of the outputs (0)",
    "batch_stride_a": "elements from one batch index of A to the next (0, which is packed)",
    "batch_stride_b": "the same for B, or from one group's B to the next (0)",
    "batch_stride_ds": "the same for the Ds (0)",
    "batch_stride_e": "the same for the outputs (0)",
    "b_count": "2 for a pair of Bs (2 if the epilogue has acc0 and acc1, else 1)",
    "step_b": "2 makes a pair the even and the odd columns of one row-major matrix (1)",
    "step_ds": "2 makes each D every other element of its memory (1)",
    "step_e": "the same for the outputs (1)",
    "kbatch": "split-K factor",
    "batch": "number of independent problems",
    "groups": "number of Bs, each for its own run of A's rows",
    "dtype": "type of A: f16, bf16, f32, f64, fp8, bf8, i8, ... (f16)",
    "b_dtype": "type of B (A's)",
    "a_block": "quantises A, with a scale for each block of MxK such as 1x128; * is a whole axis",
    "b_block": "the same for B, in KxN such as 128x1; its type may then be i4, u4 or f4e2m1 too",
    "a_scale_dtype": "type of A's scales: a float, fp8 or e8m0 (f32; e8m0 for f4e2m1)",
    "b_scale_dtype": "the same for B",
    "a_zeros": "1 gives each block of A a zero point (0)",
    "b_zeros": "the same for B (0)",
    "a_tensor_scale": "1 gives all of A one more scale (0)",
    "b_tensor_scale": "the same for B (0)",
    "e_dtype": "type of each output (A's; i32 for integers, bf16 for fp8)",
    "ds": "each D as axes[:dtype[:layout]], with axes mn, m, n or scalar ('mn mn')",
    "epilogue": "an expression such as 'relu(acc + d0)', or one of CK's names (acc * d0 * d1)",
    "pipeline": "the main loop",
    "tile": "a workgroup's tile, as 128x128x64",
    "waves": "its grid of waves, as 2x2",
    "instruction": "the matrix instruction, as 32x32x8",
    "stages": "prefetch stages",
    "tail_split": "on Hopper, the most slices for each tile of the last wave",
    "tf32": "1 lets NVIDIA's tensor cores multiply f32, rounded to 11 bits (0)",
}


@contextmanager
def located(place: str) -> Iterator[None]:
    """Prefixes `place`, such as a file or a line, to any usage error raised inside."""
    try:
        yield
    except (UsageError, UsageTypeError) as error:
        raise UsageError(f"{place}: {error}") from None
