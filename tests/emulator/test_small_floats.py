"""gfx950's scaled instructions, against the formats' definitions and the guide's layouts."""

import itertools

import numpy as np
import pytest

from .snippets import run

# The bits of the exponent and of the mantissa, in the order of cbsz's and blgp's codes.
FORMATS = {"fp8": (4, 3), "bf8": (5, 2), "fp6": (2, 3), "bf6": (3, 2), "fp4": (2, 1)}


def value_of(codes, name):
    exponent_bits, mantissa_bits = FORMATS[name]
    exponent, mantissa = codes >> mantissa_bits & 2**exponent_bits - 1, codes % 2**mantissa_bits
    power = np.maximum(exponent, 1) - (2 ** (exponent_bits - 1) - 1)
    size = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0**power
    return np.where(codes >> exponent_bits + mantissa_bits, -size, size)


def filling(first, rows, bits):
    """Assembly that packs each lane's row of codes into registers, and the range of those."""
    count, lines = len(rows[0]) * bits // 32, []
    for lane, row in enumerate(rows):
        packed = sum(int(code) << bits * i for i, code in enumerate(row))
        lines += [
            f"v_writelane_b32 v{first + i}, {packed >> 32 * i & 0xFFFFFFFF}, {lane}"
            for i in range(count)
        ]
    return ";".join(lines), f"v[{first}:{first + count - 1}]"


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize(
    "names", [("fp8", "bf8"), ("fp4", "fp4"), ("fp8", "fp4"), ("bf6", "fp6")], ids="-".join
)
def test_a_scaled_mfma_scales_each_block_of_32(size, names):
    random, depth, lines, operands, matrices = np.random.default_rng(0), 2048 // size, [], [], []
    for first, name, byte in zip((32, 48), names, (1, 2), strict=True):
        bits = 1 + sum(FORMATS[name])
        codes = random.integers(0, 2**bits, (size, depth)) & ~0x40  # no NaN and no infinity
        scales = random.integers(120, 135, (4, size, depth // 32))
        matrices.append(value_of(codes, name) * 2.0 ** (scales[byte] - 127).repeat(32, axis=1))
        rows, scale_rows = [], []
        for group, row in itertools.product(range(64 // size), range(size)):
            halves = [16 * group + half + i for half in (0, depth // 2) for i in range(16)]
            rows.append(codes[row, halves if bits == 8 else range(32 * group, 32 * group + 32)])
            scale_rows.append(scales[:, row, group])
        fill, registers = filling(first, rows, bits)
        lines += [fill, filling(first + 8, scale_rows, 8)[0]]
        operands.append(registers)
    cbsz, blgp = (list(FORMATS).index(name) for name in names)
    lines.append(
        f"s_nop 1; v_mfma_scale_f32_{size}x{size}x{depth}_f8f6f4 v[64:{63 + size * size // 64}], "
        f"{', '.join(operands)}, 1.0, v40, v56 op_sel:[1,0,0] op_sel_hi:[0,1,0] cbsz:{cbsz} "
        f"blgp:{blgp}; s_nop 15; s_nop 3; v_mov_b32 v1, v66"
    )
    lanes, expected = np.arange(64), matrices[0] @ matrices[1].T + 1
    result = run(";".join(lines), chip="gfx950").view(np.float32)
    np.testing.assert_allclose(result, expected[lanes // size * 4 + 2, lanes % size], rtol=1e-6)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        # The bytes of v2 are 0x21, 0xf7, 0x38 and 0xc4. Only a scale's exponent counts.
        ("v_cvt_scalef32_pk_f16_fp4 v1, v2, 1.0", 0x3C00_3800),
        ("v_cvt_scalef32_pk_bf16_fp4 v1, v2, 0x40400000 op_sel:[1,0,0]", 0xC140_4140),
        ("v_cvt_scalef32_pk_f32_fp4 v[0:1], v2, 0.5 op_sel:[0,1,0]", 0x3F40_0000),
        ("v_cvt_scalef32_pk_f16_fp8 v1, v2, 2.0 op_sel:[1,0,0]", 0xC600_4000),
        ("v_cvt_scalef32_f32_fp8 v1, v2, 4.0 op_sel:[0,1,0]", 0x4080_0000),
        ("v_cvt_scalef32_f16_bf8 v1, v2, 1.0 op_sel:[0,1,1]", 0x3800_BBBB),
        # 5 / 2 is a tie that goes to 2, and -1024 saturates.
        ("v_cvt_scalef32_pk_fp4_f32 v1, 0x40a00000, 0xc4800000, 2.0 op_sel:[0,0,1,0]", 0xAAAA_F4BB),
        ("v_cvt_scalef32_pk_fp4_f16 v1, v3, 1.0 op_sel:[0,0,0,1]", 0xAA42_BBBB),
        ("v_cvt_scalef32_pk_fp8_f32 v1, 2.0, -4.0, 2.0 op_sel:[0,0,0,1]", 0xC038_BBBB),
        ("v_cvt_scalef32_pk_bf8_f16 v1, v3, 0.5", 0xAAAA_4440),
        (
            "".join(f"v_mov_b32 v{i}, v3;" for i in range(16, 32))
            + "v_cvt_scalef32_pk32_fp6_f16 v[32:37], v[16:31], 2.0;"
            "v_cvt_scalef32_pk32_bf16_fp6 v[16:31], v[32:37], 4.0; v_mov_b32 v1, v31",
            0x4080_4000,
        ),
        ("v_dot2_f32_f16 v1, v3, v3, 1.0", 0x40C0_0000),
        ("v_mov_b32 v1, 1.0; v_dot2c_f32_bf16 v1, 0x40003f80, v4", 0x4080_0000),
        ("v_dot8_i32_i4 v1, v2, 0x11111111, 2", 1 + 2 + 7 - 1 - 8 + 3 + 4 - 4 + 2),
        ("v_dot8_u32_u4 v1, v2, 0x11111111, 0", 1 + 2 + 7 + 15 + 8 + 3 + 4 + 12),
        ("v_cvt_off_f32_i4 v1, 12", 0xBE80_0000),
        ("v_cvt_pkrtz_f16_f32 v1, 0x3f801fff, 0xc7800000", 0xFBFF_3C00),
        ("v_cvt_pk_u8_f32 v1, 0x44000000, 1, v1", 0xAAAA_FFBB),
        ("v_sat_pk_u8_i16 v1, 0xffff0123", 0x00FF),
        ("v_pk_fmac_f16 v3, v3, v3; v_mov_b32 v1, v3", 0x4600_4000),
        ("v_pk_lshrrev_b16 v1, 4, v2 op_sel_hi:[0,1]", 0x0C43_0F72),
        (
            "v_mov_b32_sdwa v1, v2 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT src0_sel:BYTE_1",
            0xFFFF_F700,
        ),
    ],
)
def test_an_unpacking_instruction_gives_what_the_manual_says(source, expected):
    seed = (
        "v_mov_b32 v1, 0xaaaabbbb; v_mov_b32 v2, 0xc438f721; v_mov_b32 v3, 0x40003c00;"
        "v_mov_b32 v4, 0x3f803f80"
    )
    assert set(run(f"{seed}; {source}", chip="gfx950")) == {expected}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("ds_swizzle_b32 v1, v0 offset:swizzle(SWAP,16)", lambda i: i ^ 16),
        ('ds_swizzle_b32 v1, v0 offset:swizzle(BITMASK_PERM,"p0pi1")', lambda i: i & ~8 ^ 2 | 1),
        ("ds_permute_b32 v1, v9, v0 offset:4", lambda i: (i - 1) % 64),
        ("v_mov_b32_dpp v1, v0 wave_ror:1 row_mask:0xf bank_mask:0xf", lambda i: (i - 1) % 64),
        ("v_mov_b32_dpp v1, v0 row_newbcast:3 row_mask:0xf bank_mask:0xf", lambda i: i & 48 | 3),
    ],
)
def test_codes_move_between_lanes(source, expected):
    assert list(run(source, chip="gfx950")) == [expected(lane) for lane in range(64)]
