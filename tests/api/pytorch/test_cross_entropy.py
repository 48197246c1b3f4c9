"""eg.torch.linear_cross_entropy against PyTorch's unfused loss."""

import pytest

import epigemm as eg
from tests.helpers import on_gpus

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional
slow = pytest.mark.slow

CLASSES, WIDTH = 600, 16  # the backward pass takes three chunks, the last of them short
QUANTIZED = eg.Quantized(torch.ones(CLASSES, WIDTH).char(), torch.ones(CLASSES), block=(1, -1))


def unfused(x, weight, labels, bias=None, **options):
    logits = F.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(logits.reshape(-1, len(weight)), labels.flatten(), **options)
    return losses.view(labels.shape) if losses.ndim else losses


def operands(place="cpu", dtype=torch.float32, rows=(2, 20)):
    shapes = (*rows, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    x, weight, bias = (torch.randn(x).to(place, dtype).requires_grad_() for x in shapes)
    labels = torch.randint(CLASSES, rows, device=place)
    labels.view(-1)[1::3] = -100
    return x, weight, labels, bias


def with_gradients(function, x, weight, labels, bias, **options):
    loss = function(x, weight, labels, bias=bias, **options)
    seed = torch.linspace(0.5, 2, loss.numel()).view(loss.shape).to(loss)
    trained = [y for y in (x, weight, bias) if y is not None and y.requires_grad]
    return loss, *torch.autograd.grad(loss, trained, seed)


def assert_same(*arguments, function=None, tolerance=1e-4, **options):
    functions = function or eg.torch.linear_cross_entropy, unfused
    got, wanted = (with_gradients(f, *arguments, **options) for f in functions)
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_value_and_the_gradients(place, reduction):
    assert_same(*operands(place), reduction=reduction)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_operand(frozen):
    arguments = operands()
    arguments[frozen].requires_grad_(False)
    assert_same(*arguments)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_all_labels_ignored(reduction):
    x, weight, labels, bias = operands()
    assert_same(x, weight, torch.full_like(labels, 7), bias, ignore_index=7, reduction=reduction)


@pytest.mark.parametrize(
    "case", ["ties", "large", "masked classes", "masked row", "infinity", "nan"]
)
def test_unusual_logits(place, case):
    x, weight, labels, bias = operands(place)
    labels = labels.abs() % 100
    with torch.no_grad():
        x.round_(), weight.round_(), bias.zero_()
        match case:
            case "ties":
                weight.fill_(1)
            case "large":
                bias[::2], bias[1::2] = 1e4, -1e4
            case "masked classes":
                bias[100:] = -torch.inf
            case "masked row":
                bias.fill_(-torch.inf)
            case "infinity":
                bias[300] = torch.inf
            case "nan":
                x[0, 3, 0] = torch.nan
    assert_same(
        x, weight, labels, bias, reduction="none", tolerance=1e-2 if case == "large" else 1e-4
    )


@slow
@pytest.mark.parametrize("rows", [(), (0,), (1,)], ids=str)
def test_few_rows_and_no_bias(rows):
    assert_same(*operands(rows=rows)[:3], None, reduction="sum")


@slow
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_accurate_as_pytorch(place, autocast):
    arguments = operands(place, torch.float32 if autocast else torch.bfloat16)
    wide = [x.detach().double().requires_grad_() if x.requires_grad else x for x in arguments]

    def under_autocast(function):
        return torch.autocast(place, torch.bfloat16, autocast)(function)

    ours, theirs = (
        with_gradients(under_autocast(f), *arguments)
        for f in (eg.torch.linear_cross_entropy, unfused)
    )
    for got, peer, wanted in zip(ours, theirs, with_gradients(unfused, *wide), strict=True):
        assert got.dtype == peer.dtype
        assert (got - wanted).norm() <= max(2 * (peer - wanted).norm(), 1e-3 * wanted.norm())


@slow
def test_gradcheck():
    x, weight, labels, bias = operands(dtype=torch.float64)

    def losses(x, weight, bias):
        return eg.torch.linear_cross_entropy(x, weight, labels, bias=bias, reduction="none")

    assert torch.autograd.gradcheck(losses, (x, weight, bias), fast_mode=True)


def test_a_second_derivative_is_refused_and_not_dropped():
    x, weight, labels, bias = operands()
    loss = eg.torch.linear_cross_entropy(x, weight, labels, bias=bias)
    [slope] = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(eg.Error, match="no second derivative"):
        (loss + slope.square().sum()).backward()


def test_under_compile_with_changing_rows():
    torch._dynamo.reset()
    compiled = torch.compile(
        eg.torch.linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows in ((2, 20), (2, 21)):
        assert_same(*operands(rows=rows), function=compiled)


@pytest.mark.parametrize("label", [CLASSES, -1, 2**32 + 5])
def test_a_label_out_of_range(place, label):
    x, weight, labels, bias = operands(place)
    labels[0, 0] = label
    if place == "cpu":
        with pytest.raises(eg.Error, match=f"labels has {label}; each must be from 0 to 599"):
            eg.torch.linear_cross_entropy(x, weight, labels, bias=bias)
    else:
        losses = eg.torch.linear_cross_entropy(x, weight, labels, bias=bias, reduction="none")
        assert losses[0, 0].isnan() and losses.isnan().sum() == 1


@on_gpus
def test_nothing_waits_for_the_gpu(place):
    arguments = operands(place)
    with_gradients(eg.torch.linear_cross_entropy, *arguments)
    if place == "cpu":
        pytest.skip("its kernels are built")
    torch.cuda.set_sync_debug_mode("error")
    try:
        eg.torch.linear_cross_entropy(*arguments[:3], bias=arguments[3]).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "avg"}, "reduction is 'avg'"),
        ({"labels": torch.zeros(2, 20)}, "labels is torch.float32"),
        ({"labels": torch.zeros(40, dtype=torch.long)}, r"the shapes \[\(2, 20, 16\), .*\(40,\)"),
        ({"bias": torch.zeros(3)}, r"\(3,\)\]; they must be"),
        ({"weight": QUANTIZED}, r"weight is <Quantized .* such as its dequantize\(\)"),
        ({"labels": [0] * 40}, "labels is .*; give a torch.Tensor"),
        ({"bias": torch.zeros(CLASSES, dtype=torch.int8)}, "bias is torch.int8"),
        ({"bias": torch.zeros(CLASSES, device="meta")}, "x is on cpu but bias is on meta"),
        ({"ignore_index": None}, "ignore_index is None"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(["x", "weight", "labels", "bias"], operands(), strict=True))
    with pytest.raises(eg.Error, match=message):
        eg.torch.linear_cross_entropy(**arguments | change)
