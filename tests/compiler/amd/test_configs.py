"""Choosing and refusing AMD configs, and the order of the tiles."""

import itertools
from dataclasses import replace

import pytest

import epigemm as eg
from epigemm.compiler.choice import candidates, pipelines_of
from epigemm.spec.config import satisfies
from epigemm.spec.targets import target_named
from tests.emulator.cases import PIPELINES, every_pipeline

pytest.importorskip("iree.compiler", reason="a GPU machine may have only a library")
from epigemm.mlir.amd.lowering import AmdLowering
from epigemm.mlir.amd.placement import tile_of

LARGE = eg.Problem(3840, 4096, 4096)


def choices(problem, target, **given):
    return candidates(problem, target_named(target), eg.Config(**given))


def test_a_missing_pipeline_is_refused_with_the_nearest(target):
    assert sorted(pipelines_of(target_named(target))) == sorted(PIPELINES[target])
    for pipeline in {"compute_v4", "pingpong", "scheduled", "decode", "wgmma"} - set(
        PIPELINES[target]
    ):
        message = f"{target} has no pipeline {pipeline}; the nearest is compute_v3"
        with pytest.raises(ValueError, match=message):
            choices(LARGE, target, pipeline=pipeline)


@every_pipeline
def test_a_pipeline_that_is_asked_for_is_kept(target, pipeline):
    assert {config.pipeline for config in choices(LARGE, target, pipeline=pipeline)} == {pipeline}


@pytest.mark.parametrize(
    "given",
    [
        {"tile": (96, 48, 32)},
        {"waves": (4, 1)},
        {"instruction": (32, 32, 8)},
        {"stages": 1},
        {"stages": 3},
        {"split_k": 5},
        {"batch_invariant": True},
    ],
    ids=str,
)
def test_each_field_is_settable_alone(given):
    for config in choices(LARGE, "gfx942", **given):
        assert satisfies(config, eg.Config(**given))
        assert config.pipeline and config.tile and config.waves and config.stages


@pytest.mark.parametrize(
    ("target", "problem", "given", "limit"),
    [
        ("gfx942", LARGE, {"tile": (256, 256, 128)}, "131072 bytes of LDS, and gfx942 has 65536"),
        ("gfx942", LARGE, {"tile": (256, 256, 64), "waves": (8, 4)}, "2048 threads.*limit is 1024"),
        ("gfx942", LARGE, {"tile": (256, 256, 64), "waves": (1, 2)}, "512 registers a lane"),
        ("gfx1100", LARGE, {"tile": (256, 128, 32), "waves": (2, 2)}, "has 256 for everything"),
        ("gfx942", LARGE, {"tile": (72, 64, 64), "waves": (2, 2)}, "a multiple of 32x32x16"),
        ("gfx942", LARGE, {"instruction": (32, 32, 16)}, "is 16x16x16 or 32x32x8"),
        ("gfx1100", eg.Problem(64, 64, 64, a="f32"), {"instruction": (16, 16, 4)}, "is none"),
        ("gfx942", LARGE, {"stages": 4}, "compute_v3 has 2, memory has 3"),
        ("gfx950", LARGE, {"pipeline": "compute_v4", "stages": 4}, "compute_v4 has 2 or 3"),
        (
            "gfx950",
            LARGE,
            {"pipeline": "compute_v4", "tile": (256, 256, 64), "stages": 3},
            "196608 bytes of LDS",
        ),
        ("gfx950", replace(LARGE, k=4100), {"pipeline": "compute_v4"}, "K.*a multiple of 64"),
        ("gfx950", replace(LARGE, k=128), {"pipeline": "compute_v4"}, "at least 192"),
        (
            "gfx950",
            replace(LARGE, a=eg.Operand("f16", stride=4097)),
            {"pipeline": "compute_v4"},
            "each row or column of A to start and end on a dword",
        ),
        ("gfx942", replace(LARGE, n=200), {"pipeline": "pingpong"}, "N of at least 256"),
        ("gfx942", replace(LARGE, b="f16"), {"pipeline": "pingpong"}, "B column-major"),
        ("gfx942", LARGE, {"pipeline": "pingpong", "tile": (128, 256, 64)}, "tile=256x256x64"),
        ("gfx942", eg.Problem(256, 256, 256, a="i8"), {"pipeline": "pingpong"}, "f16 or bf16"),
        (
            "gfx942",
            LARGE,
            {"pipeline": "compute_v3", "tile": (96, 96, 48), "waves": (2, 2)},
            "A has 9216 bytes.*a multiple of 4096",
        ),
        ("gfx942", LARGE, {"pipeline": "scheduled", "waves": (2, 2)}, "needs 8 waves"),
        ("gfx942", LARGE, {"pipeline": "scheduled", "tile": (128, 128, 32)}, "whose K is 64"),
        ("gfx950", LARGE, {"pipeline": "scheduled", "instruction": (16, 16, 16)}, "=16x16x32"),
        ("gfx942", LARGE, {"pipeline": "scheduled", "tile": (256, 384, 64)}, "128 accumulators"),
        ("gfx942", LARGE, {"pipeline": "decode", "tile": (32, 80, 64)}, "multiple of 16x64x64"),
        ("gfx942", replace(LARGE, a="f32"), {"pipeline": "decode"}, "of type f16 or bf16"),
        ("gfx942", eg.Problem(None, None, None), {"pipeline": "scheduled"}, "spans under 2 GiB"),
        ("gfx942", eg.Problem(64, 64, 999, b="i8"), {"pipeline": "memory"}, "nearest is linalg"),
    ],
)
def test_an_impossible_config_is_refused_before_compiling(compiles, target, problem, given, limit):
    with pytest.raises(ValueError, match=limit):
        eg.compile(problem, target=target, config=eg.Config(**given))
    assert not compiles


@pytest.mark.parametrize(
    ("target", "pipeline", "method", "dropped", "message"),
    [
        ("gfx942", "compute_v3", "options", {"prefetch_num_stages": 1}, "does not prefetch"),
        ("gfx950", "compute_v4", "options", {"prefetch_num_stages": 1}, "bytes of LDS"),
        (
            "gfx942",
            "compute_v3",
            "entries",
            {"mma_kind": "#iree_gpu.mma_layout<MFMA_F32_32x32x8_F16>", "subgroup": [2, 2, 0]},
            "v_mfma_f32_32x32x8_f16, not 16x16x16",
        ),
    ],
)
def test_what_iree_drops_is_caught_afterwards(
    monkeypatch, cold_cache, target, pipeline, method, dropped, message
):
    original = getattr(AmdLowering, method)
    monkeypatch.setattr(AmdLowering, method, lambda *given: original(*given) | dropped)
    config = eg.Config(pipeline=pipeline, tile=(128, 128, 64), waves=(2, 2), split_k=1)
    with pytest.raises(eg.CompileError, match=f"IREE did not build .*{message}"):
        eg.compile(LARGE, target=target, config=config)


def test_the_first_choices_on_gfx942():
    def first(*shape):
        return choices(eg.Problem(*shape), "gfx942")[0]

    assert (first(3840, 4096, 4096).pipeline, first(3840, 4096, 4096).split_k) == ("scheduled", 1)
    assert first(16, 4096, 4096).pipeline == "decode"
    assert first(48, 4096, 4096).pipeline == "memory"
    assert first(128, 128, 32768).split_k > 1


def test_the_tuner_meets_the_other_pipelines_early():
    large, decoding = (choices(eg.Problem(m, 4096, 4096), "gfx942")[:5] for m in (4096, 16))
    assert {"scheduled", "pingpong", "compute_v3"} <= {x.pipeline for x in large}
    assert {"decode", "memory"} <= {x.pipeline for x in decoding}


def test_batch_invariant_choices_sum_in_one_order(target):
    firsts = [
        choices(eg.Problem(m, 4096, 4096), target, batch_invariant=True)[0] for m in (1, 100, 4096)
    ]
    assert len({(config.instruction, config.split_k) for config in firsts}) == 1


@pytest.mark.parametrize(
    ("target", "waves", "registers", "lds", "occupancy"),
    [
        ("gfx942", 4, 64, 0, 8),
        ("gfx942", 4, 129, 0, 3),  # registers come in eights
        ("gfx942", 4, 64, 32768, 2),
        ("gfx950", 4, 64, 32768, 5),
        ("gfx942", 8, 250, 65536, 2),
        ("gfx1100", 4, 97, 0, 12),
    ],
)
def test_occupancy(target, waves, registers, lds, occupancy):
    assert target_named(target).occupancy(waves, registers, lds) == occupancy


@pytest.mark.parametrize("grid", [(1, 1, 1), (1, 15, 16), (3, 7, 5), (2, 23, 1)], ids=str)
def test_each_tile_has_one_workgroup(target, grid):
    tiles = list(itertools.product(*map(range, grid)))
    taken = [tile_of(i, len(tiles), *grid[1:], target_named(target)) for i in range(len(tiles))]
    assert sorted(taken) == tiles


def test_the_tiles_on_a_chiplet_share_their_operands():
    gpu, side = target_named("gfx942"), 48
    for chiplet in range(gpu.chiplets):
        at_once = range(chiplet, gpu.compute_units, gpu.chiplets)
        _, rows, columns = zip(
            *(tile_of(i, side**2, side, side, gpu) for i in at_once), strict=True
        )
        assert len(set(rows)) + len(set(columns)) == 13  # of 39, if they were in one row
