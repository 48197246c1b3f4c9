"""The custom operators under the transforms of `torch.func`.

Those cannot use the `autograd.Function` that PyTorch makes for a custom operator. So while one is
active, the dispatcher hands each call to the `Function` here, which has a rule for `vmap` too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import TransformType, retrieve_current_functorch_interpreter
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from epigemm.spec.errors import UsageError

NO_FORWARD_MODE = "eg.torch has no forward-mode derivative; use backward() or grad()"

Rule = Callable[..., Any]

_library = torch.library.Library("epigemm", "IMPL")


def register_rules(
    operator: Any, backward: Rule | None = None, set_up: Rule | None = None,
    mapped: Rule | None = None,
) -> None:  # fmt: skip
    """Gives an operator its gradients, as `torch.library.register_autograd` takes them.

    `mapped` takes the number of `vmap`'s samples and then the operator's arguments, in which each
    tensor has the samples on its first axis, or one for all. By default they take turns.
    """
    if backward:
        torch.library.register_autograd(operator, backward, setup_context=set_up)
    rules = _Rules(operator, backward, set_up, mapped or partial(in_turn, operator))
    _library.impl(operator, partial(_under_transform, rules), "FuncTorchDynamicLayerFrontMode")


def in_turn(operator: Any, size: int, *arguments: Any) -> Any:
    """The operator's results for one sample after another, stacked."""

    def sample(index: int, x: Any) -> Any:
        return x[index % len(x)] if isinstance(x, Tensor) else x

    each = [operator(*tree_map(partial(sample, index), arguments)) for index in range(size)]
    return tree_map(lambda *results: torch.stack(results), *each)


@dataclass(frozen=True)
class _Rules:
    operator: Any
    backward: Any
    set_up: Any
    mapped: Rule


def _under_transform(rules: _Rules, *given: Any) -> Any:
    transform, schema = retrieve_current_functorch_interpreter(), rules.operator._schema
    if transform.key() == TransformType.Functionalize:  # which takes no Function, and has no work
        api = FunctorchFunctionalizeAPI(transform)
        arguments = api.unwrap_tensors(given)
        with api.redispatch_to_next():
            results = rules.operator(*arguments)
        return api.wrap_tensors(results)
    defaults = [x.default_value for x in schema.arguments[len(given) :]]
    leaves, tree = tree_flatten([*given, *defaults])
    return _Transformed.apply(rules, partial(tree_unflatten, treespec=tree), *leaves)


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    """A Function sees no tensor in a list, so this takes flat arguments and a way to nest them."""

    @staticmethod
    def forward(rules: _Rules, nested: Rule, *leaves: Any) -> Any:
        return _as_results(rules.operator(*nested(leaves)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.rules, ctx.nested, *leaves = inputs
        if ctx.rules.set_up:
            ctx.rules.set_up(ctx, ctx.nested(leaves), output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        needs, returns = ctx.nested(ctx.needs_input_grad[2:]), ctx.rules.operator._schema.returns
        view = SimpleNamespace(**vars(ctx), saved_tensors=ctx.saved_tensors, needs_input_grad=needs)
        is_list = isinstance(returns[0].type, torch.ListType)
        return None, None, *tree_leaves(ctx.rules.backward(view, *([grads] if is_list else grads)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise UsageError(NO_FORWARD_MODE)

    @staticmethod
    def vmap(info: Any, in_dims: Any, rules: _Rules, nested: Rule, *leaves: Any) -> Any:
        stacks = [
            x if not isinstance(x, Tensor) else x[None] if axis is None else x.movedim(axis, 0)
            for x, axis in zip(leaves, in_dims[2:], strict=True)
        ]
        return _as_results(rules.mapped(info.batch_size, *nested(stacks))), 0


def _as_results(results: Any) -> Any:
    return tuple(results) if isinstance(results, list) else results
