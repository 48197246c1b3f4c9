"""Shapes files, as people and spreadsheets save them."""

import re
import tracemalloc

import pytest

import epigemm as eg
from epigemm._cases import Case
from epigemm.cli.shapes_file import read_shapes
from epigemm.spec.limits import MAX_DIMENSION

PLAIN = "name,m,n,k,ds,epilogue\nup,16,4096,1024,n:f32 mn,relu(acc + d0) + d1\ndown,*,8,8,,acc\n"
EXPECTED = [
    Case(
        eg.Problem(16, 4096, 1024, ds=[eg.Operand("f32", axes="n"), "f16"], epilogue="AddReluAdd"),
        eg.Config(),
        "up",
    ),
    Case(eg.Problem(None, 8, 8), eg.Config(), "down"),
]

SAVED_AS = {
    "plain": PLAIN,
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "no last newline": PLAIN.rstrip(),
    "UTF-8 with a mark": PLAIN.encode("utf-8-sig"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": PLAIN.encode("utf-16-le"),
    "Windows-1252": f"Größen\n{PLAIN}".encode("cp1252"),
    "semicolons": "sep=;\n" + PLAIN.replace(",", ";"),
    "padded": PLAIN.replace(",", " ,\N{NO-BREAK SPACE}"),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', PLAIN),
    "titles, comments and empty rows": "Shapes,,\n\n" + PLAIN.replace("\n", "\n,,,\n# note\n\n"),
    "in a code fence": f"```csv\n{PLAIN}```\n",
    "coloured": PLAIN.replace("up", "\x1b[32mup\x1b[0m\0"),
    "with remarks": PLAIN.replace("epilogue", "epilogue,Remarks").replace("d1\n", "d1,slow\n"),
    "capitals": PLAIN.replace("name,m,n,k,ds", "Name,M,N,K,DS").replace("n:f32", "N:FP32"),
    "empty last columns": PLAIN.replace("\n", ",,\n"),
    "a repeated header": PLAIN.replace("down", PLAIN.split()[0] + "\ndown"),
    "grouped digits": PLAIN.replace("4096", '"4,096"').replace("1024", "1 024"),
    "decimals": PLAIN.replace("4096", "4096.00").replace("1024", "1.024E+03"),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "shapes.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_shapes(path)

    return read


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_same_shapes_however_they_were_saved(read, form):
    assert read(SAVED_AS[form]) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["x", "é", "Größe", "5€"])
def test_a_tiny_file_is_decoded_exactly(read, encoding, name):
    assert read(f"name,m,n,k\n{name},8,8,8".encode(encoding))[0].name == name


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_keeps_its_quotes_and_line_numbers(read, encoding):
    with pytest.raises(ValueError, match="line 3: k is 'x'"):
        read('m,n,k\r\n8,"4,096",8\r\n8,8,x\r\n'.encode(encoding))


def test_a_small_file_takes_little_memory(read):
    read(PLAIN)  # the first read imports the decoder
    tracemalloc.start()
    read(PLAIN)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**22


def test_every_column(read):
    cells = {
        "m": "1..64", "n": 32, "k": 16, "batch": 2, "kbatch": 4, "dtype": "bf16", "b_dtype": "i8",
        "e_dtype": "f32 fp8", "a_layout": "C", "b_layout": "R", "e_layout": "C", "stride_a": 72,
        "stride_b": 40, "stride_ds": 80, "stride_e": 88, "pipeline": "memory", "tile": "128x32x64",
        "ds": "mn mn:f16:C m scalar", "epilogue": '"acc + d0 + d1, d2 * d3"',
    }  # fmt: skip
    [case] = read(",".join(cells) + "\n" + ",".join(map(str, cells.values())))
    assert case.config == eg.Config(pipeline="memory", tile=(128, 32, 64), split_k=4)
    assert case.problem == eg.Problem(
        range(1, 65), 32, 16, batch=2, a=eg.Operand("bf16", "C", 72), b=eg.Operand("i8", "R", 40),
        ds=[eg.Operand("f32", "R", 80), eg.Operand("f16", "C", 80), eg.Operand("f32", axes="m"),
            eg.Operand("f32", axes="")],
        e=[eg.Operand("f32", "C", 88), eg.Operand("fp8", "C", 88)],
        epilogue="acc + d0 + d1, d2 * d3",
    )  # fmt: skip


def test_open_sizes(read):
    header = "m,n,k,batch,stride_a,stride_b,batch_stride_a,batch_stride_ds,tail_split,ds,epilogue"
    [case] = read(f"{header}\n*,8..4096/8,'1..64,*,*,64 .. 100 / 16,*,512,4,mn n,AddAdd")
    assert case.config == eg.Config(tail_split=4)
    assert case.problem == eg.Problem(
        None, range(8, 4097, 8), range(1, 65), batch=range(1, MAX_DIMENSION + 1),
        a=eg.Operand("f16", stride=None, batch_stride=None),
        b=eg.Operand("f16", "C", range(64, 97, 16)),
        ds=[eg.Operand("f16", batch_stride=512), eg.Operand("f16", axes="n")], epilogue="AddAdd",
    )  # fmt: skip


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header with the columns m, n and k"),
        ("8,8,8\n", "no header"),
        ("m,n,k\n", "a header but no rows"),
        ("m,n,k,dtyp\n8,8,8,f16", "line 1: there is no column 'dtyp'; did you mean dtype?"),
        ("m,n,k,n\n8,8,8,8", "the column n is there twice"),
        ("m,n,k\n8,8,8\n8,,8", "line 3: column n is empty"),
        ("m,n,k\n8,8,8.5", "line 2: k is '8.5'"),
        ("m,n,k\n8,8,4.000", "which is 4 or 4000"),
        ("m,n,k\n8,8,4.1E+03", "line 2: k is '4.1E+03'"),
        ("m,n,k\n8,4,096,8", "quote any cell that holds the delimiter"),
        ("m,n,k,kbatch\n8,8,4,096", "quote any cell that holds the delimiter"),
        ('m,n,k,name\n8,8,8,"open\n9,9,9,next\n', "line 2: a quote is opened and never closed"),
        ("m,n,k\n8,8,8\n#REF!,8,8", "line 3: m is '#REF!'"),
        ("name,m,n,k\n#1,8,8,x", "line 2: k is 'x'"),
        ("name,m,n,k\nup,8,8,8\nTotal,8,8,8", "line 3: Total looks like a row of sums"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_what_cannot_be_read_is_named(read, content, message):
    with pytest.raises(ValueError, match=rf"shapes\.csv: .*{re.escape(message)}"):
        read(content)


def test_a_pair_follows_from_the_epilogue_or_from_its_columns(read):
    text = "m,n,k,epilogue,step_b,step_ds\n8,8,8,acc0 * acc1 + d0,,2\n8,8,8,,2,\n"
    two, woven = (case.problem for case in read(text))
    assert (two.b, two.ds) == ((eg.Operand("f16", "C"),) * 2, (eg.Operand("f16", step=2),))
    assert (woven.b, str(woven.epilogue)) == ((eg.Operand("f16", step=2),) * 2, "silu(acc0) * acc1")
