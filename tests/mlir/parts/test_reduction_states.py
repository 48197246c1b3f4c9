"""min, argmax, argmin and logsumexp, and the memory that a reduction takes."""

import numpy as np
import pytest

import epigemm as eg
from epigemm import _gemm
from epigemm.compiler.choice import best_tiling
from epigemm.mlir.planning import build_module
from epigemm.spec.targets import target_named
from tests.helpers import Operands, check, target_of

slow = pytest.mark.slow
PIPELINES = [
    pytest.param(eg.Config(split_k=1), id="default"),
    pytest.param(eg.Config(split_k=2), id="split", marks=slow),
    pytest.param(eg.Config(pipeline="linalg", split_k=1), id="linalg", marks=slow),
    pytest.param(eg.Config(pipeline="unfused"), id="unfused", marks=slow),
]
OF_ROWS = "x = acc + d0; argmax(x, axis=-1), argmin(x, axis=-1), min(x, axis=-1), logsumexp(x, -1)"


def awkward_rows(n):
    rows = np.zeros((11, n), np.float32)
    rows[1, [n // 3, n - 1]], rows[1, [n // 2, n - 2]] = 5, -5
    rows[2, [n // 2, n - 1]], rows[2, 3] = np.nan, np.inf
    rows[3] = -np.inf
    rows[4] = np.inf
    rows[5, [n - 3, n - 1]], rows[5, 1] = np.inf, -np.inf
    rows[6] = 1e4 + np.arange(n) % 7
    rows[7], rows[7, n - 1] = -np.inf, -1e4
    rows[8] = np.nan
    rows[9, ::2] = -0.0
    rows[10] = np.linspace(-200, 200, n)
    return rows


@pytest.mark.emulated
@pytest.mark.parametrize("config", PIPELINES)
@pytest.mark.parametrize("axis", [-1, pytest.param(-2, marks=slow)])
def test_ties_nan_infinities_and_large_logits(device, config, axis):
    x = awkward_rows(1203) if axis == -1 else awkward_rows(1203).T.copy()
    a, b = np.zeros((len(x), 128), np.float16), np.zeros((x.shape[1], 128), np.float16).T
    epilogue = OF_ROWS.replace("-1", str(axis))
    first, last, least, total = check(a, b, x, epilogue=epilogue, device=device, config=config)
    assert first.dtype == last.dtype == np.int32
    np.testing.assert_array_equal(first, x.argmax(axis))
    np.testing.assert_array_equal(last, x.argmin(axis))
    np.testing.assert_array_equal(least, x.min(axis))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(
            total, np.logaddexp.reduce(x.astype("f8"), axis), rtol=4e-7, atol=3e-5
        )


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("config", PIPELINES)
@pytest.mark.one_in(2)
def test_rows_columns_and_everything_of_a_batch(device, config):
    """Every term counts in the result, and exp(x) alone would underflow."""
    draw = Operands(exact=True)
    a, b = draw((2, 139, 256)), draw((2, 256, 150), layout="C")
    epilogue = "x = acc / 64 - 200; logsumexp(x, -1), logsumexp(x, -2), logsumexp(x), argmin(x, -2)"
    results = check(a, b, epilogue=epilogue, device=device, config=config)
    np.testing.assert_array_equal(results[3], eg.reference(a, b).argmin(-2))


@pytest.mark.parametrize("rows", [(), (1,), (3,), (40,)], ids=str)
@pytest.mark.parametrize("layout", "CR")
@pytest.mark.one_in(8)
def test_a_greedy_token(device, rows, layout):
    draw = Operands(exact=True)
    a, b = draw((*rows, 16)), draw((16, 20011), layout=layout)
    check(a, b, epilogue=lambda acc: np.argmax(acc, axis=-1), device=device, exact=True)


@pytest.mark.parametrize(
    "epilogue",
    [
        "2 * d0, sum(d0, axis=0), argmin(d0, axis=0)",
        pytest.param("2 * d0, sum(d0, axis=0), argmax(d0, axis=1), min(d0)", marks=slow),
    ],
)
def test_a_problem_with_no_product_reduces_in_blocks(device, epilogue):
    draw = Operands(exact=True)
    a, b, d = draw((150, 0)), draw((0, 1064)), draw((150, 1064))
    check(a, b, d, epilogue=epilogue, device=device, exact=True)


@pytest.mark.one_in(2)
def test_the_rows_of_groups(device, config):
    draw = Operands(exact=True)
    a, b = draw((90, 32)), draw((3, 32, 150), layout="C")
    options = {"offsets": [9, 9, 80], "device": device, "config": config}
    best, total = eg.grouped_gemm(a, b, epilogue="argmax(acc, 1), logsumexp(acc, 1)", **options)
    x = np.concatenate([eg.reference(a[:9], b[0]), eg.reference(a[9:80], b[2])])
    np.testing.assert_array_equal(best, [*x.argmax(1), *[0] * 10])
    np.testing.assert_allclose(total, [*np.logaddexp.reduce(x, 1), *[0] * 10], rtol=4e-7, atol=3e-5)


@pytest.mark.parametrize("config", PIPELINES)
@pytest.mark.parametrize("ends", [[9, 9, 21, 22, 300], [5, 170, 170, 171, 310], [0] * 5], ids=str)
@pytest.mark.one_in(6)
@pytest.mark.slow_on_cpu
def test_the_columns_of_groups(device, config, ends):
    """Groups start inside one another's blocks. Every real term is below the last rows' zeros."""
    draw = Operands(exact=True)
    a, b = draw((310, 256)), draw((5, 256, 150), layout="C")
    epilogue = "x = -abs(acc) / 64 - 1; sum(x, axis=0), argmax(x, axis=0), logsumexp(x), min(x)"
    found = eg.grouped_gemm(a, b, offsets=ends, epilogue=epilogue, device=device, config=config)
    x = np.zeros((310, 150))
    for top, bottom, own in zip([0, *ends], ends, b, strict=False):
        x[top:bottom] = -abs(a[top:bottom].astype("f8") @ own) / 64 - 1
    expected = x.sum(0), x.argmax(0), np.logaddexp.reduce(x, None), x.min()
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=4e-7, atol=3e-5)


@slow
@pytest.mark.parametrize("dtype", ["f64", "i32"])
def test_an_index_tells_apart_what_f32_cannot(device, dtype):
    a, b = (
        np.ones((2, 1), dtype.replace("64", "8").replace("32", "4")),
        2**30 + np.arange(300) % 170,
    )
    check(a, b[None].astype(a.dtype), epilogue="argmax(acc, axis=1)", device=device, exact=True)


@pytest.mark.parametrize("target", ["cpu", "gfx942", "gfx950", "gfx1201", "sm_80", "sm_90"])
@pytest.mark.parametrize(
    "config",
    [
        eg.Config(),
        eg.Config(pipeline="linalg"),
        eg.Config(split_k=4),
        eg.Config(pipeline="unfused"),
    ],
    ids=str,
)
@pytest.mark.one_in(2)
def test_a_value_that_is_only_reduced_is_never_stored(target, config):
    problem = eg.Problem(2048, 131072, 512, a="bf16", epilogue="logsumexp(acc, axis=1)")
    bindings = build_module(best_tiling(problem, target_named(target), config)).bindings
    assert bindings.workspace_bytes(problem.typical._replace(units=132)) < 100e6


@pytest.mark.parametrize("target", ["cpu", "gfx942", "gfx950", "gfx1100", "sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("fields", "config"),
    [
        ({"epilogue": "logsumexp(acc, axis=1)"}, eg.Config(batch_invariant=True)),
        ({"epilogue": "sum(acc, axis=0), max(acc)", "groups": 8}, eg.Config()),
        ({"epilogue": "acc, max(abs(acc))"}, eg.Config()),
    ],
    ids=["batch-invariant", "groups", "beside an output"],
)
@pytest.mark.one_in(6)
def test_nor_is_it_in_the_other_forms(target, fields, config):
    problem = eg.Problem(2048, 131072, 512, a="bf16", **fields)
    bindings = build_module(best_tiling(problem, target_named(target), config)).bindings
    assert bindings.workspace_bytes(problem.typical._replace(units=132)) < 2048 * 131072 * 4 / 7


@pytest.mark.parametrize(
    ("target", "config"),
    [
        ("cpu", {"batch_invariant": True, "split_k": 2}),
        ("sm_90", {"batch_invariant": True, "split_k": 2}),
        ("gfx942", {"batch_invariant": True, "split_k": 2}),
        ("cpu:x86-64-v3", {"batch_invariant": True, "tile": (24, 48, 64)}),
        ("sm_80", {"batch_invariant": True, "pipeline": "linalg", "tile": (64, 24, 64)}),
        ("sm_80", {"pipeline": "linalg", "tile": (256, 128, 32), "waves": (4, 2)}),
        ("gfx942", {"pipeline": "pingpong"}),
        ("gfx942", {"pipeline": "compute_v3", "tile": (256, 256, 64)}),
        ("gfx950", {"pipeline": "compute_v4"}),
    ],
    ids=str,
)
def test_nor_is_it_under_any_config(target, config):
    problem = eg.Problem(2048, 131072, 512, a="bf16", epilogue="logsumexp(acc, axis=1)")
    tiling = best_tiling(problem, target_named(target), eg.Config(**config))
    size = build_module(tiling).bindings.workspace_bytes(problem.typical._replace(units=132))
    assert size / (2048 * 131072 * 4) < tiling.is_split * tiling.config.split_k + 1 / 7


@pytest.mark.parametrize(
    "config",
    [
        {"pipeline": "linalg", "tile": (256, 128, 32), "waves": (4, 2)},
        {"pipeline": "linalg", "tile": (64, 24, 64), "batch_invariant": True},
    ],
    ids=["in bands", "widened"],
)
def test_tiles_of_nvidias_linalg_that_suit_no_stage(device, config):
    if target_of(device).driver != "cuda":
        pytest.skip("these are NVIDIA's configs")
    draw, epilogue = Operands(), "x = acc + d0; x, sum(x, axis=1), max(x, axis=0)"
    operands = draw((300, 96)), draw((96, 200), layout="C"), draw((200,))
    check(*operands, epilogue=epilogue, config=eg.Config(split_k=1, **config), device=device)


@pytest.mark.parametrize(
    "options", [{}, {"split_k": 4}, {"config": eg.Config(batch_invariant=True)}], ids=str
)
@pytest.mark.one_in(3)
def test_nor_is_it_by_a_kernel_with_open_sizes(options):
    a, b = np.empty((2048, 64), "f4"), np.empty((131072, 64), "f4").T
    settings = "argmax(acc, axis=1)", None, options.get("split_k"), options.get("config"), None
    call = _gemm.bound([a, b], settings)
    assert call.artifact.description.bindings.workspace_bytes(call._extents) < 20e6


def test_every_spelling_gives_one_graph():
    torch = pytest.importorskip("torch")

    def graph(epilogue):
        return eg.Problem(4, 4, 4, epilogue=epilogue).epilogue

    spellings = {
        "min": [lambda x: np.min(x, axis=1), lambda x: torch.amin(x, dim=1), lambda x: x.amin(1)],
        "argmax": [lambda x: np.argmax(x, 1), lambda x: torch.argmax(x, dim=1), "acc.argmax(-1)"],
        "argmin": [lambda x: np.argmin(x, axis=1), lambda x: x.argmin(dim=-1)],
        "logsumexp": [lambda x: torch.logsumexp(x, 1), lambda x: np.logaddexp.reduce(x, axis=1),
                      lambda x: torch.special.logsumexp(x, dim=1)],
    }  # fmt: skip
    for name, others in spellings.items():
        ours = graph(lambda x, name=name: getattr(eg.ops, name)(x, axis=1))
        assert {*map(graph, others), graph(f"{name}(acc, axis=1)")} == {ours}


@pytest.mark.parametrize("axis", ["mn", "bmn"])
def test_an_index_that_could_overflow_is_refused(axis):
    a = np.ones((2**16, 1), np.float32)
    with pytest.raises(eg.Error, match="4294967296 terms, and its index is an i32"):
        eg.gemm(a, a.T, epilogue=f"argmax(acc, axis={axis!r})")


@pytest.mark.parametrize(
    ("n", "options", "message"),
    [
        (3, {"epilogue": "argmax(acc)"}, "runs over 2 axes"),
        (3, {"epilogue": "argmin(acc, axis=(0, 1))"}, "runs over 2 axes"),
        (0, {"epilogue": "argmax(acc, axis=1)"}, "along an empty axis"),
        (3, {"epilogue": "argmax(acc, axis=1)", "out_dtype": "f32"}, "give i32"),
        (3, {"epilogue": "min(acc, 0)"}, r"write minimum\(x, y\)"),
    ],
)
def test_refusals(n, options, message):
    with pytest.raises(eg.Error, match=message):
        eg.gemm(np.ones((2, 4), "f4"), np.ones((4, n), "f4"), **options)


def test_no_terms():
    a, b = np.ones((2, 4), "f4"), np.ones((4, 0), "f4")
    least, total, best = eg.gemm(a, b, epilogue="min(acc, axis=1), logsumexp(acc), argmax(acc, 0)")
    assert (least.tolist(), total, best.shape) == ([np.inf] * 2, -np.inf, (0,))
