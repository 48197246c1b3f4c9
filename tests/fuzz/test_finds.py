"""Inputs that once broke a reader, through the checks that `run.py` fuzzes with."""

import json
import zlib

import pytest

import epigemm as eg
from epigemm.runtime.store import artifact
from tests.api.shapes import samples
from tests.fuzz import run

TUNINGS, [_, LAUNCHED, _] = run.SEEDS[run.tuned][0], run.SEEDS[run.description]
[OLD] = run.SEEDS[run.old_description]


def changed(**fields):
    return json.dumps(json.loads(run.OPEN_SAMPLE) | fields).encode()


@pytest.fixture
def read(tmp_path):
    def read(reader, content):
        (path := tmp_path / "input").write_bytes(content)
        reader(path)

    return read


@pytest.mark.parametrize("reader", run.SEEDS, ids=lambda reader: reader.__name__)
def test_the_seeds_are_sound(read, reader):
    for seed in run.SEEDS[reader]:
        assert not refusal(read, reader, seed)


def refusal(read, reader, content):
    try:
        read(reader, content)
    except eg.Error as error:
        assert str(error).replace("\n", "").isprintable()
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (run.old_description, OLD.replace(b'"fixed": 900', b'"fixed": []'), "fixed is []"),
        (run.old_description, OLD.replace(b'"per_row": 404', b'"per_row": -1'), "per_row is -1"),
        (run.old_description, OLD.replace(b'"per_row": 404', b'"per_row": 0'), "is negative"),
        (run.old_description, run.OPEN_SAMPLE, "cannot be read"),
        (run.description, changed(constants=["m"]), "are open"),
        (run.description, changed(constants="mnk"), "are open"),
        (run.description, changed(constants=[[]]), "cannot be read"),
        (run.description, changed(scratch=["*", "__doc__", 2**40]), "depends on '__doc__'"),
        (run.description, changed(scratch=["//", "m", 0]), "cannot be read"),
        (run.description, changed(scratch=["**", "m", 2]), "not a formula"),
        (run.description, changed(scratch=["-", 0, "m"]), "is negative"),
        (run.description, changed(scratch=["*", 2**62, "m"]), "too large"),
        (run.description, LAUNCHED.replace(b'"stop": 8', b'"stop": 0.5'), "stop is 0.5"),
        (run.sources, b"", "sources that cannot be read"),
        (run.sources, b"not zlib", "sources that cannot be read"),
        (run.sources, b'{"mlir": ""}', "sources that cannot be read"),
        (run.sources, b'{"mlir": [], "assembly": []}', "sources that cannot be read"),
        (run.sources, b'{"mlir": "\\ud800", "assembly": ""}', "sources that cannot be read"),
        (run.sources, b"[" * 100_000, "sources that cannot be read"),
        (run.expression, b"clip('')[0]", "cannot read the epilogue"),
        (run.expression, b"sum(acc, clip(())[0])", "cannot read the epilogue"),
        (run.expression, b"bitwise_count(2**64)", "cannot read the epilogue"),
        (run.tuned, TUNINGS.replace(b"12.5", b"9" * 400), "a time is 999"),
        (run.tuned, TUNINGS.replace(b'"tile"', b'"\\u001b[2J"'), "argument '\\x1b[2J'"),
        (run.description, changed(config={"\ud800": 1}), "argument '\\ud800'"),
        (run.logs, b'{"version": 2, "m": 1, "a": {"\\ud800": 1}}', "argument '\\ud800'"),
        (run.shapes, b"\r" * 2**19, "no header"),  # this took minutes
    ],
    ids=lambda x: x.__name__ if callable(x) else "",
)
def test_it_is_refused(read, reader, content, message):
    assert message in refusal(read, reader, content)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"\x8f\xff " + samples.LT.encode(), ""),  # the decoder used to complain
        (b"GemmTunableOp_BFloat16_TN\x1b[0m,,tn_96_24_64", ""),
        (b"M,N,K,cu_num,dtype\n24,96,64,1,bf16\n#REF!,96,64,1,bf16", "m is '#REF!'"),
        (b"tag,M,N,K,dtype,t A,t B\nx,24,96,64,bf16,N,T\nTotal,24,96,64,,,", "tA is ''"),
    ],
)
def test_a_log_is_not_misread_in_silence(tmp_path, caplog, content, said):
    (path := tmp_path / "log").write_bytes(content)
    assert eg.read_shapes(path) == [samples.PLAIN]
    assert [said in message for message in caplog.messages] == [True] * bool(said)


def test_a_failure_without_a_reason_can_be_written_and_read_again(read):
    assert not refusal(read, run.tuned, TUNINGS.replace(b"it crashed with SIGSEGV", b""))


def test_sources_are_not_unpacked_past_the_limit(read, monkeypatch):
    monkeypatch.setattr(artifact, "_MAX_BYTES", 2**16)
    packed = zlib.compress(run.SOURCES.replace(b"module", b" " * 2**17))
    assert "sources that cannot be read" in refusal(read, run.sources, packed)


@pytest.mark.slow
@pytest.mark.parametrize("reader", run.SEEDS, ids=lambda reader: reader.__name__)
def test_any_one_token_may_be_odd(read, reader):
    tokens = [token for seed in run.SEEDS[reader] for token in run.TOKEN.finditer(seed)]
    edited = (run.replaced(token, word) for token in tokens for word in run.ODDITIES)
    assert sum(bool(refusal(read, reader, content)) for content in edited) > len(tokens)
