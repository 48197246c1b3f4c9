"""Convolutions that the backend takes as products."""

import pytest

from tests.api.pytorch.backend_helpers import (
    F,
    assert_same,
    compiled,
    tensors,
    torch,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("log")


def embedded(x, weight, bias=None):
    convolve = getattr(F, f"conv{x.ndim - 2}d")
    return convolve(x, weight, bias, stride=weight.shape[2:])


def taken(caplog):
    return [x.split()[1] for x in caplog.messages if x.startswith("took")]


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 8, 12), (16, 3, 4, 2), (16,)], [(2, 3, 9, 7), (16, 3, 2, 3)],
        [(1, 5, 12), (8, 5, 3), (8,)], [(6, 3, 2, 4, 4), (8, 3, 2, 4, 4)],
    ],
    ids=["an image", "edges left over", "a signal", "one patch of a video"],
)  # fmt: skip
@pytest.mark.one_in(4)
def test_patches_are_multiplied(shapes, place, caplog, log):
    operands = tensors(*shapes, dtype=torch.float64, place=place)
    assert_same(embedded, *operands, generates=place != "cpu")
    assert taken(caplog) == ["convolution"] and len(log.fused()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("has_bias", [True, False])
def test_gradients_keep_their_values_and_strides(layout, has_bias, place, caplog):
    x, weight, bias = tensors((2, 3, 8, 9), (16, 3, 4, 4), (16,), dtype=torch.float64, place=place)
    x, weight = (y.to(memory_format=layout) for y in (x, weight))
    trained = [y.requires_grad_() for y in (weight, bias)[: 1 + has_bias]]

    def function(*xs):
        return embedded(x, *xs)

    got, wanted = (with_gradients(f, trained) for f in (compiled(function, True), function))
    torch.testing.assert_close(got, wanted, check_stride=True)
    assert taken(caplog) == ["convolution", "convolution_backward"]


@pytest.mark.slow
def test_the_gradient_of_an_image_is_left(caplog):
    operands = [x.requires_grad_() for x in tensors((2, 3, 8, 8), (16, 3, 4, 4))]
    got, wanted = (with_gradients(f, operands) for f in (compiled(embedded), embedded))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    assert taken(caplog) == ["convolution"]


@pytest.mark.slow
def test_the_batch_may_change(caplog):
    function = compiled(embedded, generates=True)
    for batch in (2, 3, 5, 8):
        operands = tensors((batch, 3, 8, 8), (16, 3, 4, 4))
        torch.testing.assert_close(function(*operands), embedded(*operands))
    assert len(taken(caplog)) == 2  # the first batch, and any


@pytest.mark.parametrize(
    "settings", [{"stride": 1}, {"padding": 1}, {"dilation": 2}, {"groups": 2}], ids=str
)
@pytest.mark.one_in(4)
def test_other_convolutions_are_left(settings, caplog):
    def function(x, weight):
        return F.conv2d(x, weight, **{"stride": 2} | settings)

    assert_same(function, *tensors((2, 4, 8, 8), (8, 4 // settings.get("groups", 1), 2, 2)))
    assert not taken(caplog)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [3, 16])
def test_by_itself_it_takes_only_an_image_on_a_gpu(channels, place, caplog):
    shapes = (2, channels, 32, 32), (64, channels, 4, 4)
    operands = [x / 4 for x in tensors(*shapes, dtype=torch.bfloat16, place=place)]
    assert_same(embedded, *operands, generates=True, options={"epigemm.fuse": "auto"})
    assert len(taken(caplog)) == (channels == 3 and place != "cpu")
