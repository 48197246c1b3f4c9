"""The passes that the backend adds to Inductor, and the key under which it caches their results."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

from epigemm.compiler import toolchain
from epigemm.compiler.build import generator_identity
from epigemm.runtime.store import library
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.torch._inductor import nodes
from epigemm.torch._inductor.patches import multiply_patches
from epigemm.torch._inductor.products import is_product
from epigemm.torch._inductor.rewriting import fuse_products, pair_halves


def with_our_passes(patches: dict[str, Any], always: bool) -> dict[str, Any]:
    """The patches to Inductor's config that add our passes after any of the user's."""
    ours: dict[str, Callable[[Graph], None]] = {
        "joint_custom_post_pass": partial(_before_partition, always=always),
        "post_grad_custom_pre_pass": partial(_after_partition, always=always),
    }
    added = {}
    for hook, function in ours.items():
        given = patches.get(hook, getattr(config, hook))
        earlier, key = as_sequence(given), f"{hook} {always=}"
        # From 2.13 a hook takes several passes, and tells some of them whether this is inference.
        takes_several = torch.__version__ >= "2.13"
        added[hook] = (
            [*earlier, _Pass((), function, key)] if takes_several else _Pass(earlier, function, key)
        )
    return added


class _Pass(CustomGraphPass):  # type: ignore[misc]
    def __init__(self, earlier: Sequence[Any], function: Callable[[Graph], None], key: str) -> None:
        self._earlier, self._function, self._key = earlier, function, key

    def __call__(self, graph: Graph) -> None:
        for function in self._earlier:
            function(graph)
        self._function(graph)

    def uuid(self) -> Any:
        """None turns Inductor's caches off, as a user's pass that has no key does by itself."""
        keys = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self._earlier]
        return (_identity(), _settings(), self._key, *keys) if all(keys) else None


def _settings() -> str:
    """What else decides a fusion: TF32, and without the compiler the kernels in the libraries."""
    kernels = toolchain.version() or sorted(path.name for path, _ in library.contents())
    return f"{torch.backends.cuda.matmul.fp32_precision} {kernels}"


@cache
def _identity() -> str:
    """Changes with this backend's source, and with all that it asks about kernels."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join([generator_identity().encode(), *sources])).hexdigest()


def _before_partition(joint: Graph, always: bool) -> None:
    pair_halves(joint, always)
    save_epilogue_results(joint)


def _after_partition(graph: Graph, always: bool) -> None:
    multiply_patches(graph, always)
    fuse_products(graph, always)


def save_epilogue_results(joint: Graph) -> None:
    """Has the partitioner save `x + a @ b` for the backward pass, and not the bare product.

    It takes the product to be in memory anyway. Once that is fused, saving it would cost a store.
    So the ops after a product are not recomputed, as long as each is the only reader of the last.
    """
    if torch._functorch.config.activation_memory_budget < 1:  # the user would sooner recompute
        return
    for node in filter(is_product, joint.nodes):
        size = nodes.byte_count(node)
        if "recompute" in node.meta:  # the user has checkpointed it
            continue
        while len(readers := nodes.readers(node)) == 1:
            [node] = readers
            if not nodes.is_pointwise(node) or nodes.byte_count(node) != size:
                break
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
