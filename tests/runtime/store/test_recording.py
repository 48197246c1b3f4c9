"""EPIGEMM_RECORD, and the libraries that are built from it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import epigemm as eg
from epigemm import _gemm, cli
from epigemm._quantized import array, parts
from epigemm.cli import compile as compile_command
from epigemm.cli.shapes_file import read_problems
from epigemm.runtime.store import recording
from epigemm.spec.targets import GPUS, target_named
from tests.emulator import CHIPS
from tests.emulator.attach import emulating
from tests.helpers import Operands, check, check_groups, run_script

new = Operands()
LENGTHS = (1, 2, 7, 32, 33, 64, 255, 256, 1001)


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("EPIGEMM_RECORD", str(path := tmp_path / "runs" / "record.jsonl"))
    _gemm.forget()
    yield path
    _gemm.forget()


@pytest.fixture
def serve(record, tmp_path, monkeypatch, remove_compiler):
    """Call it to build the record's library for a target, and to have nothing else from then on."""

    def serve(target, *flags):
        folder = str(tmp_path / "kernels")
        words = ["compile", "--problems", str(record), "--target", target, "-o", folder, *flags]
        assert cli.main(words) == 0
        monkeypatch.delenv("EPIGEMM_RECORD")
        monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", folder)
        monkeypatch.setenv("EPIGEMM_CACHE_DIR", str(tmp_path / "empty"))
        remove_compiler()
        _gemm.forget()

    return serve


def planned(inputs, epilogue):
    """Does what a call does until it needs its kernel. Returns the arguments that this takes."""
    return _gemm._planned(inputs, None, (epilogue, None, None, None, None), None).arguments


def test_a_layer_is_one_line_in_the_format_of_the_misses(record):
    w, bias = new((48, 32)).T, new((48,))
    for shape in [(1,), (5,), (5,), (3, 40), (0,)]:
        check(new((*shape, 32)), w, bias, epilogue="acc + d0")
    [line] = map(json.loads, record.read_text().splitlines())
    assert (line["version"], line["config"]) == (1, {}) and line["target"].startswith("cpu")
    layer = eg.Problem(None, 48, 32, ds=[eg.Operand("f16", axes="n")], epilogue="acc + d0")
    assert eg.Problem.from_json(json.dumps(line["problem"])) == layer
    assert eg.read_shapes(record) == [layer]


def test_a_repeated_call_does_not_reach_the_recorder(record, monkeypatch):
    x, w = new((5, 32)), new((48, 32)).T
    kernel = eg.load(eg.compile(eg.Problem.like(x, w), target="cpu"))
    kernel(x, w)
    assert eg.read_shapes(record) == [eg.Problem(None, 48, 32)]
    eg.gemm(x, w)
    monkeypatch.setattr(_gemm, "record_call", None)
    monkeypatch.setattr(recording, "is_recording", None)
    assert (eg.gemm(x, w) == kernel(x, w)).all()


def test_a_weight_gradients_k_is_open(record):
    planned([new((20, 48)).T, new((20, 32))], None)
    [problem] = eg.read_shapes(record)
    assert (problem.k, problem.n) == (None, 32) and problem.is_multiple("m", 8)


def test_a_call_that_is_refused_is_not_recorded(record):
    with pytest.raises(ValueError, match="wgmma"):
        eg.gemm(new((5, 32)), new((32, 8)), config=eg.Config(pipeline="wgmma"))
    assert not record.exists()


def test_a_file_that_cannot_be_written_costs_a_warning(record, monkeypatch, caplog):
    monkeypatch.setenv("EPIGEMM_RECORD", str(record.parents[1]))
    for m in (5, 70):
        check(new((m, 32)), new((48, 32)).T)
    assert caplog.text.count("cannot be written") == 1


@pytest.mark.slow
def test_threads_and_processes_write_each_line_once(record):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from epigemm import _gemm

        def plan(n):
            _gemm._planned([np.ones((4, 8)), np.ones((8, 2 + n % 20))], None, (None,) * 5, None)

        list(ThreadPoolExecutor(4).map(plan, range(80)))
    """
    list(ThreadPoolExecutor(2).map(run_script, [script] * 2))
    assert len(record.read_text().splitlines()) == len(eg.read_shapes(record)) == 20


# The arguments of a layer's call at a length t.
LAYERS = {
    "bias and residual": lambda t: (
        [new((t, 32)), new((48, 32)).T, new((48,)), new((t, 48))],
        "AddAdd",
    ),
    "scale for each row": lambda t: ([new((t, 32)), new((32, 48)), new((t, 1))], "acc * d0"),
    "pair": lambda t: ([new((2, t, 32)), (new((48, 32)).T,) * 2], "silu(acc0) * acc1"),
    "last token": lambda t: ([new((2, t, 32))[:, -1], new((48, 32)).T], None),
    "weight gradient": lambda t: ([new((t, 48)).T, new((t, 32))], None),
    "sum of rows": lambda t: ([new((1, t)), new((t, 48))], None),
    "transposed rows": lambda t: ([new((32, t)).T, new((48, 32)).T], None),
    "attention's scores": lambda t: ([new((3, t, 16)), new((3, t, 16), layout="C").mT], None),
    "attention's values": lambda t: ([new((3, t, t)), new((3, t + 5, 16))[:, :t]], None),
    "no product": lambda t: ([new((t, 0)), new((0, 48)), new((t, 48))], "2 * d0, sum(d0, axis=0)"),
}
SHOWN_BY_ONE_TOKEN = ("bias and residual", "scale for each row", "pair", "last token")


@pytest.mark.parametrize(
    ("layer", "length"), [*((x, 64) for x in LAYERS), *((x, 1) for x in SHOWN_BY_ONE_TOKEN)]
)
def test_the_kernels_for_any_target_cover_every_length(record, monkeypatch, layer, length):
    def call(t):
        inputs, epilogue = LAYERS[layer](t)
        return planned(inputs, epilogue).problem(epilogue, None)

    call(length)
    monkeypatch.delenv("EPIGEMM_RECORD")
    built, targets = [], [target_named(x) for x in ("cpu", "gfx942", "sm_90")]
    monkeypatch.setattr(compile_command, "write_library", lambda x, *_, **__: built.extend(x) or x)
    flags = [f"-target={x.name}" for x in targets]
    assert cli.main(["compile", f"-problems={record}", "-o=unused", *flags]) == 0
    for problem in map(call, LENGTHS):
        serving = {x.target for x in built if x.problem.covers(problem)}
        assert serving == set(targets), problem


def test_fp8_takes_the_targets_flavour(record, monkeypatch):
    planned([new((5, 32), "f8e4m3fn"), new((48, 32), "f8e4m3fn").T], None)
    built = []
    monkeypatch.setattr(compile_command, "write_library", lambda x, *_, **__: built.extend(x) or x)
    for target in (x for x in GPUS if x.fp8):
        assert cli.main(["compile", f"-shapes={record}", "-o=x", f"-target={target.name}"]) == 0
    assert all(x.problem.signature.a.dtype in x.target.fp8 for x in built)
    assert {x.problem.a.dtype for x in built} == {"f8e4m3fn", "f8e4m3fnuz"}


def test_a_quantised_product_is_read_back_and_built_for_codes_on_the_host(record, monkeypatch):
    weight = eg.Quantized(new((48, 64), "f8e4m3fn"), new((48, 2)), block=(1, 32))
    call = planned([new((5, 64)), weight.T], None).problem(None, None)
    [problem] = eg.read_shapes(record)
    assert problem.covers(call)
    built, words = [], ["compile", f"-shapes={record}", "-o=x", "-target=gfx942"]
    monkeypatch.setattr(compile_command, "write_library", lambda x, *_, **__: built.extend(x) or x)
    assert cli.main(words) == 0
    assert any(x.problem.covers(call) for x in built)
    assert cli.main([*words, "-top=1"]) == cli.main([*words, "-pipeline=linalg"]) == 2


@pytest.fixture(params=["cpu", "gfx942"])
def served_on(request):
    """A target, and the name of a device that has it."""
    if request.param == "cpu":
        yield "cpu", "cpu"
        return
    with emulating(request.getfixturevalue("stand_in"), [CHIPS["gfx942"]]):
        yield "gfx942", "hip"


@pytest.mark.parametrize("menu", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_run_on_the_cpu_is_served_with_no_compiler(serve, served_on, menu):
    def model(t, device):
        check(new((t, 32)), new((48, 32)).T, new((t, 48)), epilogue="acc + d0", device=device)

    model(16, "cpu")
    serve(served_on[0], f"-menu={menu}")
    for t in (1, 3, 70):
        model(t, served_on[1])


@pytest.mark.slow
def test_groups_and_a_loaded_kernel_are_served_too(serve, served_on):
    def model(t, target, device):
        check_groups(new((t, 32)), new((2, 48, 32)).mT, offsets=[t // 3, t], device=device)
        a, b = new((t, 16), "f32"), new((16, 8), "f32")
        kernel = eg.load(eg.compile(eg.Problem.like(a, b), target=target), device=device)
        assert kernel(a, b) == pytest.approx(a @ b, abs=1e-4)

    model(16, "cpu", "cpu")
    serve(served_on[0])
    for t in (1, 3, 70):
        model(t, *served_on)


@pytest.mark.slow
def test_quantised_fp8_is_served_as_an_mi300_holds_it(record, monkeypatch):
    """There `eg.quantize` makes FNUZ codes, and a weight that is moved there is converted."""
    weight = eg.Quantized(new((48, 64), "f8e4m3fn"), new((48, 2)), block=(1, 32))

    def model(t, weight):
        x = eg.quantize(new((t, 64), "f32"), "f8e4m3fn", block=(1, 32))
        exact = x.dequantize() @ weight.dequantize().T
        assert eg.gemm(x, weight.T, out_dtype="f32") == pytest.approx(exact, abs=1e-3)

    model(16, weight)
    built = []
    monkeypatch.setattr(compile_command, "write_library", lambda x, *_, **__: built.extend(x) or x)
    assert cli.main(["compile", f"-problems={record}", "-o=x", "-target=gfx942"]) == 0
    _gemm.forget()
    monkeypatch.setenv("EPIGEMM_RECORD", str(there := record.with_name("there.jsonl")))
    monkeypatch.setattr(parts, "wants_fnuz", lambda device: True)
    model(70, array.in_native_fp8(weight))
    for problem, _, _ in read_problems(there):
        assert any(x.problem.covers(problem) for x in built), problem


@pytest.mark.slow
def test_a_models_training_step_is_served(serve, served_on, monkeypatch):
    """Its first K is 256, where a rule for the CPU alone would save the pre-activation."""
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    torch.manual_seed(0)
    up = eg.torch.Linear(256, 512, epilogue="gelu(acc)", dtype=torch.bfloat16)
    middle = eg.torch.Linear(512, 32, epilogue="silu(acc)", dtype=up.weight.dtype)
    last = eg.torch.Linear(32, 32, epilogue="acc + d0", dtype=up.weight.dtype)
    weights = [*up.parameters(), *middle.parameters(), *last.parameters()]

    def step(*rows):
        x = torch.randn(*rows, 256).to(up.weight.dtype)
        y = last(hidden := middle(up(x)), hidden)
        wide = [w.detach().double().requires_grad_() for w in weights]
        f = torch.nn.functional
        exact = f.silu(f.linear(f.gelu(f.linear(x.double(), *wide[:2])), *wide[2:4]))
        exact = exact + f.linear(exact, *wide[4:])
        ours = [y, *torch.autograd.grad(y.sum(), weights)]
        for got, wanted in zip(ours, [exact, *torch.autograd.grad(exact.sum(), wide)], strict=True):
            assert (got.double() - wanted).norm() < 0.03 * wanted.norm()

    step(2, 8)
    serve(served_on[0])
    monkeypatch.setattr(_gemm, "_device_of", lambda *_: served_on[1])  # the tensors stay here
    for rows in [(1, 3), (3, 11), (1, 1)]:
        step(*rows)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["always", "auto"])
def test_a_compiled_model_is_served(serve, record, served_on, monkeypatch, policy):
    torch = pytest.importorskip("torch", minversion="2.11", reason="needs PyTorch 2.11")
    from tests.api.pytorch.backend_helpers import compiled, uncached

    w = (torch.randn(48, 32) / 4).requires_grad_()

    def model(x):
        return torch.relu(x @ w.T)

    def steps(policy, *lengths):
        torch._dynamo.reset()
        with uncached():
            run = compiled(model, options={"epigemm.fuse": policy})
            for x in (torch.randn(t, 32) for t in lengths):
                results = [
                    (y, *torch.autograd.grad(y.square().sum(), w)) for y in (run(x), model(x))
                ]
                torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)

    steps("always", 16)
    assert len(eg.read_shapes(record)) >= 2
    serve(served_on[0])
    monkeypatch.setattr(_gemm, "_device_of", lambda *_: served_on[1])
    steps(policy, 5, 70)


@pytest.mark.slow
@pytest.mark.parametrize("served_on", ["cpu"], indirect=True)
def test_a_layer_of_experts_is_served_with_its_routines(serve, served_on):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    torch.manual_seed(0)
    up, down = (torch.randn(3, 16, 16, requires_grad=True) for _ in range(2))

    def step(t):
        x, ids, weights = torch.randn(t, 16), torch.randint(3, (t, 2)), torch.rand(t, 2)
        y = eg.torch.moe(x, ids, weights, up, down, epilogue="relu(acc)")
        terms = torch.relu(x[:, None, None] @ up[ids]) @ down[ids]
        exact = (weights[..., None] * terms[:, :, 0]).sum(1)
        results = [(z, *torch.autograd.grad(z.square().sum(), (up, down))) for z in (y, exact)]
        torch.testing.assert_close(*results, atol=0.05, rtol=1e-3)

    step(8)
    serve(served_on[0])
    for t in (1, 3, 70):
        step(t)
