"""Calls that would lose a gradient or a residual's precision say so, and no others do."""

import warnings

import pytest

import epigemm as eg

torch = pytest.importorskip("torch", reason="needs PyTorch")

pytestmark = pytest.mark.filterwarnings("error:.*(eg.torch|out_dtype)")


def loaded(x, w, d, device, **options):
    problem = eg.Problem(8, 8, 8, a="f32", b="f32", ds=["f32"], epilogue="Add")
    target = eg.runtime.devices.open_device(device).target.name
    return eg.load(eg.compile(problem, target=target), device=device)(x, w, d, **options)


UNRECORDED = {
    "gemm": lambda x, w, d, **options: eg.gemm(x, w, d, epilogue="Add", **options),
    "offsets": lambda x, w, d, **options: eg.grouped_gemm(
        x, w[None], d, offsets=[8], epilogue="Add", **options
    ),
    "lists": lambda x, w, d, out, **options: eg.grouped_gemm(
        [x, x], [w, w], d, epilogue="Add", out=[out, None], **options
    )[0],
    "kernel": loaded,
}


@pytest.mark.parametrize("function", UNRECORDED)
def test_a_dropped_gradient_is_warned_of_at_the_callers_line(function, place, device):
    *operands, out = tensors = [torch.ones(8, 8, device=place) for _ in range(4)]

    def call():
        assert (UNRECORDED[function](*operands, out=out, device=device) == 9).all()

    call()  # the later calls are warm
    for tensor in tensors:
        tensor.requires_grad_()
        with pytest.warns(UserWarning, match=r"eg\.torch") as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                call()
        tensor.requires_grad_(False)


def test_so_is_a_dropped_tangent():
    x, forward_ad = torch.ones(8, 8), torch.autograd.forward_ad
    with forward_ad.dual_level():
        eg.gemm(x, x)
        with pytest.warns(UserWarning, match=r"tangent.*eg\.torch"):
            eg.gemm(forward_ad.make_dual(x, x), x)


def test_the_operator_never_warns_of_its_own_calls():
    def layer(x):
        return eg.torch.gemm(x, x).sum()

    x = torch.ones(8, 8, requires_grad=True)
    torch.compile(layer, fullgraph=True, backend="aot_eager")(x).backward()
    [first] = torch.autograd.grad(layer(x), x, create_graph=True)
    [second] = torch.autograd.grad(first.sum(), x)
    assert (x.grad == 16).all() and (first == 16).all() and (second == 16).all()


@pytest.mark.parametrize("form", ["function", "layer", "compiled"])
def test_a_narrowed_residual_is_warned_of_once(form, place):
    torch._dynamo.reset()
    x, w, residual = (torch.ones(8, 8, device=place) for _ in range(3))
    layer = eg.torch.Linear(8, 8, bias=False, device=place, epilogue="acc + d0")
    layer.load_state_dict({"weight": w})
    function = {
        "function": lambda x, d: eg.torch.gemm(x, w.T, d, epilogue="acc + d0"),
        "layer": layer,
        "compiled": torch.compile(layer, fullgraph=True, backend="aot_eager"),
    }[form]
    with warnings.catch_warnings(record=True) as caught, torch.autocast(place, torch.bfloat16):
        warnings.simplefilter("default")
        results = [function(x, residual) for _ in range(3)]
    assert all(y.dtype == torch.bfloat16 and (y == 9).all() for y in results)
    assert [x.filename for x in caught if "out_dtype" in str(x.message)] == [__file__]


@pytest.mark.parametrize("form", ["quantised", "grouped"])
def test_so_it_is_by_the_other_products(form):
    w = eg.Quantized(torch.ones(8, 8).char(), torch.ones(8), block=(1, -1))
    layer = eg.torch.Linear.from_quantized(w, epilogue="acc + d0").to("meta")
    x = torch.ones(8, 8, device="meta")
    with pytest.warns(UserWarning, match="out_dtype"), torch.autocast("cpu", torch.bfloat16):
        if form == "grouped":
            eg.torch.grouped_gemm(x, x[None], x, offsets=[8], epilogue="acc + d0")
        else:
            layer(x, x)


@pytest.mark.parametrize(
    ("rows", "d", "out_dtype"),
    [
        (8, torch.ones(8), None),
        (1, torch.ones(8), None),
        (8, torch.ones(1, 8), None),
        (8, torch.ones(8, 1), None),
        (8, 1.0, None),
        (8, torch.ones(8, 8).bfloat16(), None),
        (8, torch.ones(8, 8), torch.float32),
        (8, torch.ones(8, 8), torch.bfloat16),
    ],
)
def test_a_vector_or_a_stated_type_is_not_warned_of(rows, d, out_dtype):
    x, w = torch.ones(rows, 8, device="meta"), torch.ones(8, 8, device="meta")
    d = d.to("meta") if torch.is_tensor(d) else d
    with torch.autocast("cpu", torch.bfloat16):
        y = eg.torch.gemm(x, w.T, d, epilogue="acc + d0", out_dtype=out_dtype)
    assert y.dtype == (out_dtype or torch.bfloat16)
