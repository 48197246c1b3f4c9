"""`eg.read_shapes` on other programs' files."""

import os
import threading
import tracemalloc

import numpy as np
import pytest

import epigemm as eg
from epigemm import _shapes
from tests.api.shapes.samples import (
    BLOCK_SCALED,
    COLUMNS,
    FILES,
    LINES,
    LT,
    PLAIN,
    PROFILE,
    ROWS,
    linear,
)


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="file"):
        (path := tmp_path / name).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return path

    return saved


def calls_in(path, format=None, **flags):
    return {x.problem: y for x, y in _shapes.read(path, format, flags).calls.items()}


@pytest.mark.parametrize("text", LINES, ids=range(len(LINES)))
def test_a_line_is_its_problem_once(saved, text, caplog):
    assert calls_in(saved(text)) == {LINES[text]: 1}
    assert eg.read_shapes(str(saved(text))) == [LINES[text]] and not caplog.messages


SAVED_AS = {
    "as written": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "no last newline": str.rstrip,
    "UTF-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "twice, under a title": lambda text: f"Größen\n\n{text}# again\n{text}".encode("cp1252"),
    "coloured": lambda text: "".join(f"\x1b[32m{x}\x1b[0m\n" for x in text.splitlines()),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("format", FILES)
def test_each_format_however_it_was_saved(saved, format, form, caplog):
    _, text, problems = FILES[format]
    assert eg.read_shapes(saved(SAVED_AS[form](text))) == problems and not caplog.messages


@pytest.mark.parametrize("delimiter", ";\t")
@pytest.mark.parametrize("format", ["tunableop", "aiter", "iree"])
def test_a_table_from_a_spreadsheet(saved, format, delimiter):
    _, text, problems = FILES[format]
    rows = (delimiter.join(f'"{x}"' for x in line.split(",")) for line in text.splitlines())
    assert eg.read_shapes(saved("\n".join(rows).replace("1024", "1,024"))) == problems


@pytest.mark.parametrize("transposes", ["NN", "NT", "TN", "TT"])
def test_the_problem_computes_on_the_same_memory_what_blas_does(saved, transposes):
    m, n, k, lda, ldb, ldd = 5, 3, 4, 7, 8, 9
    line = f"hipblaslt-bench -r f64_r -m {m} -n {n} -k {k} --lda {lda} --ldb {ldb} --ldd {ldd} "
    line += f"--transA {transposes[0]} --transB {transposes[1]} --alpha 3 --bias_vector"
    [problem] = eg.read_shapes(saved(line))
    memory = np.random.default_rng(0).standard_normal((3, 100))

    def view(index, shape, strides):
        return np.lib.stride_tricks.as_strided(memory[index], shape, [8 * x for x in strides])

    their_a = view(0, (m, k), (1, lda) if transposes[0] == "N" else (lda, 1))
    their_b = view(1, (k, n), (1, ldb) if transposes[1] == "N" else (ldb, 1))
    theirs = 3 * their_a @ their_b + memory[2, :m, None]
    *inputs, e = problem.matrices(problem.largest)
    ours = [view(i, x.shape[1:], x.strides[1:]) for i, x in zip((1, 0, 2), inputs, strict=True)]
    np.testing.assert_allclose(eg.reference(*ours, epilogue=problem.epilogue), theirs.T)
    assert e.strides[1:] == (ldd, 1)


def test_repeats_are_counted_among_other_output(saved, caplog):
    text = f"""transA,transB,M,N,K,alpha,us
        T,N,96,24,64,1,7.5
        {{'loss': 0.3, 'function': 'train'}}
        [rank0] 12:00:01 {LT}
         30%|###   | 3/10\r 40%|####  | 4/10{LT} --iters 1{LT}
        # {LT}
        rocblas-bench INFO: nothing to run; try hipblaslt-bench --help
        $PYTHON -m train -k 3
        {PROFILE}
        {FILES["rocblas"][1]}"""
    assert calls_in(saved(text)) == {PLAIN: 3 + 9 + 1}
    assert calls_in(saved(text), "rocblas") == {PLAIN: 1}
    assert eg.read_shapes(saved(text)) == [PLAIN] and not caplog.messages


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("rocblas-bench -f gemv -r s -m 8 -n 8", "'gemv' is another routine"),
        ("rocblas-bench -f gemm -r c -m 8 -n 8 -k 8", "lacks the type 'c'"),
        ("rocblas-bench -f gemm -m $M -n 8 -k 8", "m is '$M'"),
        ("- { rocblas_function: rocblas_zgemm, M: 8, N: 8, K: 8 }", "lacks the type 'z'"),
        ("GemmTunableOp_c10::complex<float>_NN,nn_8_8_8", "lacks the type 'c10::complex<float>'"),
        ("GemmTunableOp_Half_NN,nn_8_8", "its second field"),
        (f"{LT} --gradient", "gradient is another operation"),
        (f"{LT} --grouped_gemm", "grouped_gemm is another operation"),
        (f"{LT} --scaleA 77", "scaleA is '77'"),
        (f"{LT} --a_type f6_r", "lacks the type 'f6_r'"),
        (f"{LT} --alpha nan", "alpha is 'nan'"),
        (f"{LT} --lda 8", "the stride of b is 8"),
        (f"{LT} --batch_count 2", "the outputs of the batch overlap"),
        (f"{LT} -n 0", "the product is empty"),
        (LT[:40], "it has no k"),
        (PROFILE[:60], "not a whole, flat mapping"),
        ("ckProfiler conv_fwd 1 1 0 1 0 1", "'conv_fwd' is another operation"),
        ("ckProfiler gemm_universal 8 1 0 1 0 1 8 8 8 -1 -1 -1 1", "lacks the type '8'"),
    ],
    ids=lambda x: x[-24:],
)
def test_a_line_that_cannot_be_run_is_reported_once(saved, caplog, line, reason):
    assert eg.read_shapes(saved(f"{LT}\n{line}\n[1] {line}\n{line}\n")) == [PLAIN]
    [warning] = caplog.messages
    assert "skipped 3 line(s), the first at line 2: " in warning and reason in warning
    with pytest.raises(ValueError, match="nothing in it can be run") as refusal:
        eg.read_shapes(saved(line))
    assert reason in str(refusal.value) and "TunableOp" in str(refusal.value)


@pytest.mark.parametrize(
    "text", ["", "hello\n", "token,model_dim,inter_dim,expert,topk\n1,8,8,2,1"]
)
def test_a_file_of_no_format_gets_their_names(saved, text):
    with pytest.raises(ValueError, match=r"TunableOp.*hipblaslt.*rocblas.*AITER.*ckProfiler.*iree"):
        eg.read_shapes(saved(text))


def test_bad_arguments(saved):
    with pytest.raises(ValueError, match="format is 'excel'; use one of shapes, tunableop"):
        eg.read_shapes(saved(LT), format="excel")
    with pytest.raises(ValueError, match="its format is hipblaslt, not rocblas"):
        eg.read_shapes(saved(LT), format="rocblas")
    with pytest.raises(TypeError, match="path is 3"):
        eg.read_shapes(3)


def test_aiters_bare_files_are_shapes_files_unless_the_format_is_given(saved, caplog):
    bare = saved("M,N,K\n24, 96, 64\n", "a8w8_untuned_gemm.csv")
    assert eg.read_shapes(bare) == [
        eg.Problem(24, 96, 64, ds=["f16"] * 2, epilogue="acc * d0 * d1")
    ]
    assert "-format=aiter" in caplog.text
    scaled = linear(24, 96, 64, "i8", ds=[ROWS, COLUMNS], e="bf16", epilogue="acc * d0 * d1")
    assert eg.read_shapes(bare, format="aiter") == [scaled]
    assert calls_in(bare, "aiter", dtype="bf16", epilogue="acc") == {PLAIN: 1}

    blocked = saved("M,N,K\n24, 256, 384\n", "a8w8_blockscale_untuned_gemm.csv")
    assert eg.read_shapes(blocked, format="aiter") == [BLOCK_SCALED]

    batched = saved("B,M,N,K\n4, 24, 96, 64\n", "bf16_untuned_batched_gemm.csv")
    with pytest.raises(ValueError, match=r"line 1: there is no column 'B'.*-format=aiter"):
        eg.read_shapes(batched)
    assert eg.read_shapes(batched, format="aiter") == [linear(24, 96, 64, "bf16", batch=4)]


def test_a_shapes_file_that_quotes_a_command_keeps_its_meaning_and_its_errors(saved):
    assert eg.read_shapes(saved(f"m,n,k,epilogue,notes\n8,8,8,acc,{LT}")) == [eg.Problem(8, 8, 8)]
    with pytest.raises(ValueError, match="did you mean dtype"):
        eg.read_shapes(saved(f"m,n,k,dtyp,notes\n8,8,8,f16,{LT}"))


def test_flags_give_only_what_a_file_leaves_out(saved):
    shapes = saved("m,n,k,dtype\n24,96,64,\n24,96,64,f32\n24,96,64,bf16\n")
    expected = {PLAIN: 2, linear(24, 96, 64, "f32"): 1}
    assert calls_in(shapes, dtype="bf16", epilogue="acc") == expected
    log = _shapes.read(saved(LT), None, {"dtype": "f32", "kbatch": "2"})
    assert [(x.problem, x.config) for x in log.calls] == [(PLAIN, eg.Config(split_k=2))]
    assert "-kbatch=2" in log.remarks()[1] and "nothing to -dtype" in log.remarks()[2]
    untyped = saved("hipblaslt-bench -m 96 -n 24 -k 64 --transA T")
    assert calls_in(untyped, dtype="bf16") == {PLAIN: 1}


def test_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    writer = threading.Thread(target=path.write_text, args=[f"{LT}\n" * 2000])
    writer.start()
    assert calls_in(path) == {PLAIN: 2000}
    writer.join()


def test_memory_does_not_grow_with_repeats_or_with_other_output(saved):
    def peak(count):
        path = saved("".join(f"{i} {LT}\n{{'step': {i}}}\n{PROFILE}\n" for i in range(count)))
        tracemalloc.start()
        assert calls_in(path) == {PLAIN: 10 * count}
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(2000) + 2**18 > peak(20_000)
