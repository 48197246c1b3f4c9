"""The promise. Each line may gain an optional argument, and nothing here may go."""

import dataclasses
import inspect
from functools import reduce

import pytest

import epigemm as eg
from epigemm.cli import COMMANDS
from epigemm.cli.cases import FIELDS

OPTIONS = "epilogue=None, out=None, out_dtype=None, split_k=None, config=None, device=None"
SIGNATURES = {
    "gemm": f"(a, b, *ds, {OPTIONS})",
    "grouped_gemm": f"(a, b, *ds, offsets=None, {OPTIONS})",
    "reference": "(a, b, *ds, epilogue=None, offsets=None)",
    "compile": "(problem, *, target=None, config=None)",
    "load": "(artifact, *, device=None)",
    "tune": "(problem, *, device=None, seconds=60, executor=None)",
    "build_library": "(problems, *, targets, folder, executor=None, menu=False)",
    "warm": "(problem, device=None)",
    "read_shapes": "(path, *, format=None)",
    "set_num_threads": "(n)",
    "Operand": "(dtype, layout='R', stride=0, axes='mn', shared=False, batch_stride=0, step=1, "
    "block=None, scale_dtype=None, zeros=False, tensor_scale=False)",
    "Quantized": "(codes, scales, *, block, dtype=None, scale_dtype=None, zeros=None, "
    "tensor_scale=None)",
    "Quantized.from_checkpoint": "(tensors, quantization_config)",
    "quantize": "(x, dtype, *, block, scale_dtype=None, zeros=False)",
    "Quantized.stack": "(ws)",
    "Quantized.to": "(self, device)",
    "Quantized.dequantize": "(self, dtype='f32')",
    "Problem": "(m, n, k, *, a='f16', b=None, ds=(), e=None, epilogue=None, batch=None, "
    "groups=None, k_groups=False, gathered='', listed=False)",  # the last three are internal
    "Problem.like": "(a, b, *ds, epilogue=None, out=None, out_dtype=None, offsets=None)",
    "Problem.to_json": "(self)",
    "Problem.from_json": "(text)",
    "Config": "(*, pipeline=None, tile=None, waves=None, instruction=None, stages=None, "
    "split_k=None, batch_invariant=False, tail_split=None, tf32=False)",
    "Artifact.save": "(self, path)",
    "Kernel.__call__": "(self, a, b, *ds, out=None, offsets=None)",
    **{
        f"ops.{name}": "(x)"
        for name in ["relu", "gelu", "gelu_tanh", "silu", "sigmoid", "hardswish", "softplus", "erf"]
    },
    "ops.clip": "(x, min=None, max=None)",
    "ops.where": "(condition, if_true, if_false)",
    "ops.cast": "(x, dtype)",
    **{
        f"ops.{name}": "(x, axis=None)"
        for name in ["sum", "max", "min", "argmax", "argmin", "logsumexp"]
    },
    "torch.gemm": "(a, b, *ds, epilogue=None, out_dtype=None, split_k=None, config=None)",
    "torch.Linear.from_quantized": "(w, bias=None, *, activations=None, epilogue=None, "
    "out_dtype=None)",
    "torch.load_quantized": "(model, folder)",
    "torch.grouped_gemm": "(a, b, *ds, offsets, epilogue=None, out_dtype=None, split_k=None, "
    "config=None)",
    "torch.moe": "(x, ids, weights, up, down, *, epilogue=None, up_bias=None, down_bias=None)",
    "torch.register_experts": "()",
    "torch.Linear": "(in_features, out_features, bias=True, device=None, dtype=None, *, "
    "epilogue=None, out_dtype=None)",
}
ERRORS = {"Error", "ArtifactError", "CompileError", "UnavailableError"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    if name.startswith("torch"):
        pytest.importorskip("torch", reason="needs PyTorch")
    signature = inspect.signature(reduce(getattr, name.split("."), eg))
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    assert str(inspect.Signature(bare)) == SIGNATURES[name]


def test_every_exported_name_is_pinned():
    pinned = {name.partition(".")[0] for name in SIGNATURES} - {"torch"}
    assert set(eg.__all__) == pinned | ERRORS | {"Pipeline"}
    assert {f"ops.{name}" for name in eg.ops.__all__} == {x for x in SIGNATURES if "ops." in x}
    assert all(issubclass(getattr(eg, name), eg.Error) for name in ERRORS)


def test_attributes():
    kernel = eg.load(eg.compile(eg.Problem(8, 8, 8), target="cpu"))
    artifact = kernel.artifact
    promised = [
        (kernel, "artifact device"),
        (artifact, "problem config target resources mlir assembly"),
        (artifact.problem, "m n k a b ds e epilogue batch groups layouts"),
    ]
    assert [x for owner, names in promised for x in names.split() if not hasattr(owner, x)] == []
    assert " ".join(dataclasses.asdict(artifact.resources)) == (
        "dispatches instruction registers shared_bytes scratch_bytes occupancy"
    )


def test_pipelines_commands_and_the_fields_of_a_problem():
    assert " ".join(eg.Pipeline) == (
        "compute_v3 compute_v4 memory pingpong scheduled decode wgmma wgmma_pingpong mma "
        "data_tiled linalg unfused"
    )
    assert " ".join(COMMANDS) == "run compile explain tune bench devices doctor cache"
    assert " ".join(FIELDS) == (
        "m n k a_layout b_layout ds_layout e_layout stride_a stride_b stride_ds stride_e "
        "batch_stride_a batch_stride_b batch_stride_ds batch_stride_e "
        "b_count step_b step_ds step_e kbatch batch groups dtype "
        "b_dtype a_block b_block a_scale_dtype b_scale_dtype a_zeros b_zeros a_tensor_scale "
        "b_tensor_scale e_dtype ds epilogue pipeline tile waves instruction stages tail_split tf32"
    )
