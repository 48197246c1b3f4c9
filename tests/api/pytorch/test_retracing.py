"""PyTorch's own functions and activations are traced once, and again when they are changed."""

import functools

import pytest

from epigemm.spec.epilogue.expressions import as_epilogue

torch = pytest.importorskip("torch", reason="needs PyTorch")
nn, F = torch.nn, torch.nn.functional


def text(function):
    return str(as_epilogue(function, 0))


@pytest.mark.parametrize("function", [F.gelu, F.silu, torch.relu, nn.GELU("tanh"), nn.ELU(0.5)])
def test_they_are_traced_once(function):
    def capturing(acc):
        return 2 * function(acc)

    assert as_epilogue(function, 0) is as_epilogue(function, 0)
    assert as_epilogue(capturing, 0) is as_epilogue(capturing, 0)


def test_an_activation_follows_its_settings_hooks_and_patches():
    layer, box = nn.LeakyReLU(0.25), [0]
    assert "0.25" in text(layer)
    layer.negative_slope = 0.5
    plain = text(layer)
    assert "0.5" in plain

    def adding(module, inputs, result):
        return result + box[0]

    for register in (layer.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(adding):
            for box[0] in (1, 2):
                assert text(layer).endswith(f"+ {box[0]}")
        assert text(layer) == plain
    layer.forward = functools.wraps(layer.forward)(lambda x: x + box[0])
    for box[0] in (1, 2):
        assert text(layer) == f"acc + {box[0]}"


def test_their_lookalikes_are_read_afresh():
    rand, box = torch.rand, [0]
    wrapper = functools.wraps(F.silu)(lambda x: x + box[0])
    for box[0] in (1, 2):
        assert text(wrapper) == text(lambda acc: wrapper(acc)) == f"acc + {box[0]}"
    assert len({text(lambda acc: acc + float(rand(1))) for _ in range(2)}) == 2
