"""A function is traced again whenever its graph may have changed."""

import types

import numpy as np

import epigemm as eg
from epigemm.spec.epilogue.expressions import as_epilogue

SCALE = 2.0
settings = types.ModuleType("settings")


def text(function):
    return str(as_epilogue(function, 0))


def test_a_function_of_its_parameters_and_the_libraries_is_traced_once():
    graphs = [as_epilogue(lambda x: eg.ops.relu(np.tanh(abs(x))) * SCALE, 0) for _ in range(3)]
    assert graphs[0] is graphs[1] is graphs[2]


def test_captured_and_global_numbers_are_told_apart(monkeypatch):
    def scaled(factor):
        return lambda acc: acc * factor

    numbers = [1, 1.0, True, 0.0, -0.0, 2, np.float32(3), 1]
    wanted = ["1", "1.0", "True", "0.0", "(-0.0)", "2", "3.0", "1"]
    assert [text(scaled(x)) for x in numbers] == [f"acc * {x}" for x in wanted]
    for scale in (3.0, 4.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert text(lambda acc: acc * SCALE) == f"acc * {scale}"


def test_all_other_state_is_read_afresh(monkeypatch):
    box, calls = [0], 0

    def counting(acc):
        nonlocal calls
        calls += 1
        return acc + calls

    def helper():
        return box[0]

    for n in (1, 2):
        box[0] = settings.max = n
        monkeypatch.setitem(globals(), "abs", lambda x, n=n: x + n)
        functions = [
            counting, lambda acc: acc + box[0], lambda acc: acc + helper(), lambda acc: abs(acc),
            lambda acc: acc + settings.max, lambda acc, n=n: acc + n,
        ]  # fmt: skip
        assert {text(function) for function in functions} == {f"acc + {n}"}
    assert len({text(lambda acc: acc + np.random.random()) for _ in range(2)}) == 2


def test_a_function_with_an_opcode_that_is_not_listed_is_traced_each_time():
    def with_a_dict(acc):
        return {0: acc}[0]

    assert as_epilogue(with_a_dict, 0) is not as_epilogue(with_a_dict, 0)
