"""Epilogues as text."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epigemm as eg
from epigemm.spec.epilogue.expressions import CK_EPILOGUES, as_epilogue, d_count_of
from epigemm.spec.epilogue.op_table import OPS
from epigemm.spec.epilogue.tracer import function_named


@pytest.mark.parametrize(
    "text",
    [
        "open({path!r}, 'w')",
        "__import__('pathlib').Path({path!r}).touch()",
        "import os; os.mkdir({path!r}); acc",
        "np.save({path!r}, acc)",
        "savetxt({path!r}, acc)",
        "exec('open({path!r})')",
        "acc.__class__.__init__.__globals__",
        "(lambda: acc)()",
        "[acc for _ in (1,)][0]",
        "f'{{acc}}'",
        "cast(acc, 'f16> : tensor<{path}>')",
    ],
)
def test_text_is_never_code(tmp_path, text):
    with pytest.raises(eg.Error):
        as_epilogue(text.format(path=str(tmp_path / "touched")), 0)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "9 ** 9 ** 9 ** 9",
        "1 << 10 ** 12",
        "x = 10 ** 300; y = x * x; y * y",
        "modf(acc) * 10 ** 11",
        "clip('ab') * 10 ** 11",
        "round(acc, 10 ** 200)",
        "(" * 5000 + "acc" + ")" * 5000,
        "-" * 20000 + "acc",
        "acc" + " + acc" * 5000,
        "acc" + " " * 10**6 + "+ 1",
        "9" * 10000,
    ],
    ids=lambda text: text[:20],
)
def test_text_cannot_exhaust_time_or_memory(text):
    with pytest.raises(eg.Error) as caught:
        as_epilogue(text, 0)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "must end in an expression"),
        ("acc +", "write one like 'relu(acc + d0)'"),
        ("acc + d1", "its inputs are acc, d0"),
        ("acc + bias", "its inputs are acc, d0"),
        ("addrelu", "names like AddRelu"),
        ("AddAdd", "takes 2 D(s), not 1"),
        ("max(acc, 0)", "maximum(x, y)"),
        ("swish(acc)", "silu"),
        ("relu(acc, d0)", "relu takes 1 operand(s), not 2"),
        ("acc > 0 and d0 > 0", "(acc > 0) & (acc < 6)"),
        ("0 < acc < 6", "(acc > 0) & (acc < 6)"),
        ("lambda acc, d0: acc", "write one like"),
        ("acc + 1 / 0", "division by zero"),
        ("acc\0", "null bytes"),
    ],
)
def test_a_mistake_is_explained(text, advice):
    with pytest.raises(eg.Error) as caught:
        as_epilogue(text, 1)
    assert advice in str(caught.value)


def test_an_indented_program():
    text = """
        x = acc + d0  # the pre-activation
        x, fastgelu(x)
    """
    assert as_epilogue(text, 1) == as_epilogue("acc + d0, gelu_tanh(acc + d0)", 1)


def test_ds_are_counted():
    counts = [*map(d_count_of, ["PassThrough", "AddRelu", "acc * d3", "7", "MultiDAdd"])]
    assert counts == [0, 1, 4, 0, None]


@pytest.mark.parametrize("name", CK_EPILOGUES)
def test_ck_names_print_as_their_expressions(name):
    assert str(as_epilogue(name, d_count_of(name))).count("acc") == 1
    assert as_epilogue(name, d_count_of(name)) == as_epilogue(CK_EPILOGUES[name], d_count_of(name))


ARITIES = {name: op.arity for name, op in OPS.items()} | {"where": 3, "clip": 3, "round": 1}
NUMBERS = st.one_of(st.floats(), st.integers(-(2**40), 2**40), st.booleans())


@settings(max_examples=300)
@given(st.data())
def test_printed_text_parses_back_to_the_same_graph(data):
    def epilogue(*inputs):
        values = list(inputs)
        for name in data.draw(st.lists(st.sampled_from([*ARITIES]), max_size=12)):
            operands = [data.draw(st.sampled_from(values))]
            operands += [
                data.draw(st.sampled_from(values) | NUMBERS) for _ in range(1, ARITIES[name])
            ]
            if name != "clip":
                operands = data.draw(st.permutations(operands))
            values.append(function_named(name)(*operands))
        results = values[-1], values[-1].astype("bf16"), np.ones_like(values[0]) + 1
        return data.draw(st.sampled_from([results[0], results[:1], results]))

    graph = as_epilogue(epilogue, 2)
    assert as_epilogue(str(graph), 2) == graph


def test_the_longest_epilogue_parses_back():
    def epilogue(acc):
        for step in range(490):
            acc = np.logaddexp2(acc, -1.2345678901234567e-100 * (step + 1))
        return acc

    assert as_epilogue(str(as_epilogue(epilogue, 0)), 0) == as_epilogue(epilogue, 0)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"()[],=;+-*/<~.'\n ", "acc", "d0", "1", "clip", "modf", "None"])))
def test_any_text_is_read_or_refused(words):
    try:
        graph = as_epilogue("".join(words), 1)
    except eg.Error as error:
        assert "\n" not in str(error)
    else:
        assert as_epilogue(str(graph), 1) == graph
