"""The backend of `torch.compile(model, backend="epigemm")`: Inductor with one more pass.

| Module        | Its job                                                              |
|---------------|----------------------------------------------------------------------|
| `nodes`       | Says what a node of an FX graph is, and compares symbolic sizes      |
| `orders`      | Relates a tensor's axes to those of the kernel's result              |
| `products`    | Recognises the matrix products                                       |
| `patches`     | Turns a convolution over patches into a product                      |
| `halves`      | Turns a product that is cut in two into a pair                       |
| `translation` | Turns ATen's elementwise ops and reductions into an epilogue's       |
| `regions`     | Finds all that could join a product's epilogue                       |
| `fusions`     | Makes one call out of a product and the first nodes of its region    |
| `costs`       | Estimates what such a call gains                                     |
| `rewriting`   | Picks the best call for each product, and puts it in the graph       |
| `passes`      | Hands the rewriting to Inductor, with a key for its caches           |
| `lowering`    | Writes the call into Inductor's wrapper code                         |
| `launching`   | Is what that code calls                                              |
"""

from typing import Any

import torch

from epigemm.spec.errors import UnavailableError, not_one_of

OLDEST_PYTORCH = "2.11"
_POLICIES = ("auto", "always")


def backend(
    graph: Any, inputs: Any, *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """Compiles a graph for Dynamo, which finds this function through the package's entry point."""
    if torch.__version__ < OLDEST_PYTORCH:  # PyTorch's version string compares as a version
        raise UnavailableError(
            f"the epigemm backend needs PyTorch {OLDEST_PYTORCH} or later, and this is "
            f"{torch.__version__}; upgrade it, or call eg.torch.gemm under the default backend"
        )
    from epigemm.torch._inductor.passes import with_our_passes

    others = dict(options or {})
    policy = others.pop("epigemm.fuse", "auto")
    if policy not in _POLICIES:
        raise not_one_of("the option epigemm.fuse", policy, _POLICIES)
    inductor = torch._TorchCompileInductorWrapper(mode, others, None)  # which checks them
    inductor.config |= with_our_passes(inductor.config, always=policy == "always")
    return inductor(graph, inputs)


def _reset() -> None:
    """Drops the CUDA graphs, for `torch.compiler.reset`."""
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


backend.reset = _reset  # type: ignore[attr-defined]
