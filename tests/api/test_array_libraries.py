"""PyTorch tensors and other DLPack arrays, on the CPU."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.arrays.views import to_numpy
from epigemm.spec.dtypes import dtype_of
from tests.helpers import Operands, assert_right, check

EPILOGUE = "acc * d0 + d1"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def operands(dtype="f32"):
    make = Operands(exact=True)
    return make((6, 16), dtype), make((16, 8), dtype, "C"), make((6, 8), "f32"), make((8,), "f32")


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("name", "result"), [("f32", "f32"), ("bf16", "bf16"), ("fp8", "bf16")])
def test_tensors_in_and_a_tensor_out(torch, name, result):
    arrays = operands(name)
    tensors = [torch.tensor(x.astype(np.float32)).to(getattr(torch, x.dtype.name)) for x in arrays]
    e = eg.gemm(*tensors, epilogue=EPILOGUE)
    assert isinstance(e, torch.Tensor) and dtype_of(e.dtype).name == result and e.is_contiguous()
    assert_right(e.float().numpy(), *arrays, epilogue=EPILOGUE, exact=True)


def test_any_view_of_a_tensor_is_an_input(torch):
    a, b, d0, d1 = map(torch.tensor, operands())
    expected = (a @ b) * d0 + d1
    lazily_negated = torch.complex(0 * a, -a).conj().imag, (-d0)._neg_view()
    assert all(x.is_neg() for x in lazily_negated)
    for arrays in [
        (lazily_negated[0], b, lazily_negated[1], d1),
        (a, torch.nn.Parameter(b), d0, d1.expand(6, 8)),
        (a.repeat_interleave(2, 1)[:, ::2], b.numpy(), d0.numpy()[::-1].copy()[::-1], d1),
    ]:
        assert torch.equal(eg.gemm(*arrays, epilogue=EPILOGUE), expected)


def test_any_view_of_a_tensor_is_an_output(torch):
    a, b, d0, d1 = map(torch.tensor, operands())
    expected = (a @ b) * d0 + d1
    with torch.inference_mode():
        for_inference = torch.empty(6, 8)
    outs = [torch.empty(6, 16)[:, ::2], torch.empty(6, 8)._neg_view(), for_inference, a[:, :8]]
    for out in outs:
        assert eg.gemm(a, b, d0, d1, epilogue=EPILOGUE, out=out) is out
        assert torch.equal(out, expected)


def test_a_linear_layer_on_a_batch_of_sequences(torch):
    x, w, residual = (
        torch.randint(-3, 4, shape).float() for shape in [(2, 3, 16), (8, 16), (2, 3, 8)]
    )
    for view in (x, x._neg_view()):
        e = eg.gemm(view, w.T, residual, w[:, 0], epilogue=EPILOGUE)
        assert e.is_contiguous() and torch.equal(e, view @ w.T * residual + w[:, 0])


def test_autograd_notices_that_out_was_overwritten(torch):
    a, b, d0, d1 = map(torch.tensor, operands())
    loss = (torch.ones(6, 8, requires_grad=True) * d0).sum()
    eg.gemm(a, b, d0, d1, epilogue=EPILOGUE, out=d0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_without_plain_memory_are_refused(torch):
    dense = torch.eye(4)
    nested = torch.nested.nested_tensor([dense, dense], layout=torch.jagged)
    for other in (dense.to_sparse(), dense.to("meta"), nested, dense.long()):
        with pytest.raises(TypeError, match=r"\bb is") as caught:
            eg.gemm(dense, other)
        assert isinstance(caught.value, eg.Error)
    with pytest.raises(TypeError, match="has no memory of its own"):
        torch.vmap(lambda x: eg.gemm(x, dense))(dense[None])


class Foreign:
    """An array of a library that we know only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def from_dlpack(array):
    """It is found beside the array's class."""
    return Foreign(np.from_dlpack(array))


class ForeignWithNamespace(Foreign):
    def __array_namespace__(self):
        return type("namespace", (), {"from_dlpack": staticmethod(from_dlpack)})


def test_a_dlpack_array_in_and_its_own_kind_out():
    arrays = operands()
    e = check(*map(ForeignWithNamespace, arrays), epilogue=EPILOGUE, exact=True)
    assert isinstance(e, Foreign)
    assert_right(e.array, *arrays, epilogue=EPILOGUE, exact=True)


def test_dlpack_views_as_inputs_and_outputs():
    a, b, d0, d1 = operands()
    b.flags.writeable = False
    inputs = [*map(Foreign, [a[::-1], b, d0, d1])]
    assert isinstance(check(*inputs, epilogue=EPILOGUE, exact=True), np.ndarray)
    for out in (np.empty((6, 8), np.float32), np.empty((6, 16), np.float32)[:, ::2]):
        eg.gemm(*inputs, epilogue=EPILOGUE, out=Foreign(out))
        assert_right(out, a[::-1], b, d0, d1, epilogue=EPILOGUE, exact=True)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        eg.gemm(*inputs, epilogue=EPILOGUE, out=Foreign(out))


class Immutable(Foreign):
    """As JAX's arrays do, it exports a capsule that does not call it read-only."""

    __module__ = "jaxlib._jax"


@pytest.mark.one_in(2)
@pytest.mark.parametrize("library", ["stand-in", "jax"])
def test_an_immutable_array_is_refused_as_out_before_anything_is_written(library):
    wrap = pytest.importorskip("jax.numpy").array if library == "jax" else Immutable
    a, b, _, _ = operands()
    writable, out = np.zeros((6, 8), np.float32), wrap(np.zeros((6, 8), np.float32))
    kernel = eg.load(eg.compile(eg.Problem.like(a, b), target="cpu"))
    for call in (
        lambda: eg.gemm(a, b, out=out, device="cpu"),
        lambda: eg.gemm(a, b, epilogue="acc, -acc", out=(writable, out), device="cpu"),
        lambda: eg.grouped_gemm(a, b[None], offsets=[6], out=out, device="cpu"),
        lambda: kernel(a, b, out=out),
    ):
        with pytest.raises(ValueError, match=r"out is a jax\w* array, which is immutable"):
            call()
    assert not writable.any() and not to_numpy(out, "out").any()


def test_bf16_through_dlpack(torch):
    a, b, d0, d1 = map(torch.tensor, operands())
    e = eg.gemm(*map(Foreign, [a.bfloat16(), b.bfloat16(), d0, d1]), epilogue=EPILOGUE)
    assert dtype_of(e.dtype).name == "bf16"
    assert_right(e, a, b, d0, d1, epilogue=EPILOGUE, exact=True)
