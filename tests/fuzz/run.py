"""Fuzzes one of the readers. Each may raise `eg.Error` and nothing else, and must end quickly.

pip install atheris
python -m tests.fuzz.run expression -max_total_time=180    # any of libFuzzer's flags may follow
"""

import gc
import random
import re
import sys
import tempfile
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType

import epigemm as eg
from epigemm import _shapes
from epigemm.cli.cases import FIELDS
from epigemm.cli.shapes_file import read_problems, read_shapes
from epigemm.runtime.store import artifact, tunings
from epigemm.spec.epilogue.expressions import CK_EPILOGUES, as_epilogue
from epigemm.spec.epilogue.op_table import OPS
from tests.api.quantized.fuzzing import CHECKPOINT_SEEDS, checkpoint
from tests.api.shapes import samples

DATA = Path(__file__).parents[1] / "data"
SAMPLE = eg.Artifact.read(DATA / "v1" / "gfx942.vmfb").description.to_json()
OPEN_SAMPLE = eg.Artifact.read(DATA / "v2" / "sm_90.vmfb").description.to_json()
SOURCES = b'{"mlir": "module {}", "assembly": "s_endpgm"}'
TOKEN = re.compile(rb""""[^"]*"|'\w*'|[\w.]+|\S""")
NAMES = [*OPS, *FIELDS, "where", "cast", "clip", "round", "modf", "frexp", "divmod", "sum", "max"]
NAMES += [f'"{name}"' for name in ("m", "k", "split", "stride_a", "strides", "work", "//", "*")]
NAMES += ["bias_vector", "use_e", "amaxD", "scaleC", "scaleAlpha_vector", "call_count", "clamp"]
ODDITIES = [
    "-1", "0", "-0.0", "0.5", "1e999", "2147483648", "9" * 30, "9" * 400, "9" * 5000, "acc", "nan",
    "True", "None", "null", "true", "NaN", "[]", "{}", '""', '"x"', '"\\ud800"', '"\\u0000"', "**",
    "<<", "(" * 99, "[" * 2000, "\N{SUPERSCRIPT TWO}", "\N{ARABIC-INDIC DIGIT THREE}",
]  # fmt: skip


def expression(path):
    graph = as_epilogue(path.read_bytes().decode(errors="surrogateescape"), 2)
    assert_same(lambda: as_epilogue(str(graph), 2), graph)


def shapes(path):
    for case in read_shapes(path):
        assert_same(partial(eg.Problem.from_json, case.problem.to_json()), case.problem)
        f"{case.name} {case.problem} {case.config}".encode()


def logs(path):
    """What is said of a log must be printable, and its problems must survive JSON."""
    found = _shapes.read(path, None, {"kbatch": "2"})
    "".join([*found.remarks(), *found.warnings()]).encode()
    for case, calls in found.calls.items():
        assert_same(partial(eg.Problem.from_json, case.problem.to_json()), case.problem)
        assert calls > 0


def aiter(path):
    for problem in eg.read_shapes(path, format="aiter"):
        assert_same(partial(eg.Problem.from_json, problem.to_json()), problem)


def misses(path):
    for problem, _, _ in read_problems(path):
        assert_same(partial(eg.Problem.from_json, problem.to_json()), problem)


def tuned(path):
    known = tunings.read(path)
    path.write_text(tunings._to_json(known))
    assert_same(partial(tunings.read, path), known)


def trailer(path):
    """It is only opened: IREE is never given a byte of it."""
    with suppress(eg.Error):
        artifact.Description.read(path)
    opened = eg.Artifact.read(path)
    (repr(opened) + opened.mlir + opened.assembly).encode()
    call = opened.description.launched(
        opened.problem.typical, opened.description.target.rates.units
    )
    assert opened.description.bindings.workspace_bytes(call) >= 0
    assert all(call.named(name) >= 0 for name in opened.description.bindings.passed)
    assert all(opened.assembly[x.start : x.stop] is not None for x in opened.description.launches)


def description(path):
    path.write_bytes(sealed(zlib.compress(SOURCES), path.read_bytes()))
    trailer(path)


def old_description(path):
    path.write_bytes(sealed(zlib.compress(SOURCES), path.read_bytes(), version=1))
    trailer(path)


def sources(path):
    content = path.read_bytes()
    path.write_bytes(sealed(zlib.compress(content) if content[:1] in b"{[" else content, SAMPLE))
    trailer(path)


def sealed(sources, description, version=artifact.FORMAT_VERSION):
    """An artifact with a right checksum, whatever is in it."""
    lengths = artifact._LENGTHS.pack(len(sources), len(description), version)
    body = b"module" + sources + description + lengths
    return body + artifact._seal(body)


def replaced(token, word):
    return token.string[: token.start()] + word.encode() + token.string[token.end() :]


def assert_same(read_again, value):
    try:
        assert read_again() == value, value
    except eg.Error as error:
        raise AssertionError(f"what was written cannot be read: {error}") from error


def stored_description(path):
    """The description as the file has it, whichever version that is."""
    content = path.read_bytes()
    return content[artifact._sections(content[-artifact._FOOTER_SIZE :], len(content), path)[1]]


_LAUNCH = b'[{"name": "gemm", "threads": 128, "shared_bytes": 0, "start": 0, "stop": 8}]'
SEEDS = {
    checkpoint: CHECKPOINT_SEEDS,
    expression: [
        *(text.encode() for text in CK_EPILOGUES.values()),
        b"t = np.clip(acc, -1, max=2.5); round(t, 2), frexp(d0)[1] << 2 ** 3, t if d1 > 0 else -1",
        b"cast(-acc, 'f16') % where(~(1 < 2), d0.astype(np.int8), ldexp(1, 2) // modf(0.5)[0]),",
        b"power(2, 3) * acc",
        b"exp(1) + acc",
        b"divmod(7, 2)[0]",
        b"frexp(3)[1]",
        b"round(2, 1)",
        b"x = acc * d0; x, x.sum(axis=-1), max(abs(x), axis=(0, 1)), sum(2)",
    ],
    shapes: [
        b"".join((DATA / "ck_cases.csv").read_bytes().splitlines(keepends=True)[:3]),
        b'name;m;n;k;ds;tile;epilogue\n# x\nup;1..64;4.096,0;1E+0;n:f32 mn:f16:C;8x8x8;"acc, d1"',
        "m\tn\tk\tbatch\n*\t4'096\t8\t2\r\n".encode("utf-16"),
        b"m,n,k,batch,stride_a,batch_stride_e,tail_split\n*,8..4096/8,1..64,*,64..512/16,*,4\n",
    ],
    logs: [
        *(text.encode() for _, text, _ in samples.FILES.values()),
        *(text.encode() for text in samples.LINES),
        (DATA / "v2" / "misses.jsonl").read_bytes(),
    ],
    aiter: [samples.FILES["aiter"][1].encode(), b"B;M;N;K\n4; 24; 96; 64\t\n"],
    misses: [
        (DATA / version / name).read_bytes()
        for version in ("v1", "v2")
        for name in ("misses.jsonl", "problem.json")
    ],
    tuned: [(DATA / version / "tunings.json").read_bytes() for version in ("v1", "v2")],
    trailer: [sealed(zlib.compress(SOURCES), SAMPLE)],
    description: [
        SAMPLE,
        SAMPLE.replace(b'"launches": []', b'"launches": ' + _LAUNCH),
        OPEN_SAMPLE,
    ],
    old_description: [stored_description(DATA / "v1_workspaces" / "gfx942.vmfb")],
    sources: [SOURCES, zlib.compress(SOURCES)],
}


def main(name, *flags):
    import atheris

    def mutate(content, most_bytes, seed):
        """Half of the time it replaces a whole token, which keeps the syntax sound."""
        generator, tokens = random.Random(seed), [*TOKEN.finditer(content)]
        if seed % 2 or not tokens:
            return atheris.Mutate(content, most_bytes)
        token = generator.choice(tokens)
        word = generator.choice(NAMES if token[0].isalpha() and seed % 4 else ODDITIES)
        return replaced(token, word)[:most_bytes]

    def attempt(content):
        (path := folder / "input").write_bytes(content)
        with suppress(eg.Error):
            reader(path)

    reader = {x.__name__: x for x in SEEDS}[name]
    for function in gc.get_objects():
        if type(function) is FunctionType and str(function.__module__).startswith("epigemm"):
            atheris.instrument_func(function)
    (corpus := (folder := Path(tempfile.mkdtemp(prefix="epigemm-fuzz-"))) / "corpus").mkdir()
    for number, seed in enumerate(SEEDS[reader]):
        (corpus / str(number)).write_bytes(seed)
    defaults = [f"-artifact_prefix={folder}/", "-timeout=5", "-max_len=8192"]
    atheris.Setup([name, str(corpus), *defaults, *flags], attempt, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
