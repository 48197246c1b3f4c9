"""`epigemm run` and CK's program, on each device."""

import pytest

from epigemm.cli import ck_program, main

PROBLEMS = {
    "ck": "-m=256 -n=256 -k=128",
    "split and strided": "-m=100 -n=72 -k=520 -kbatch=4 -a_layout=C -stride_a=104 -stride_e=80",
    "i8 batch": "-m=33 -n=48 -k=64 -batch=2 -prec=i8 -e_dtype=f16 -ds=m:f32,n -epilogue=AddAdd",
}


@pytest.mark.parametrize("v", [1, 2])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_run_validates(device, capsys, problem, v):
    flags = f"{PROBLEMS[problem]} -device={device} -v={v} -warmup=1 -repeat=2"
    assert main(["run", *flags.split()]) == 0
    checker = (
        "an unfused kernel on the device" if v == 1 and device != "cpu" else "float64 on the host"
    )
    assert capsys.readouterr().out.endswith(f"Validation against {checker}: correct\n")


def test_cks_program_validates(device, capsys):
    assert ck_program.main([*PROBLEMS["ck"].split(), f"-device={device}"]) == 0
    assert capsys.readouterr().out.endswith("The CPU veification result is: correct\n")


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "flags",
    [["-groups=5", "-ds=n mn"], ["-epilogue=x = acc * d0; x, sum(x, axis=0), max(x)"]],
    ids=["groups", "reductions"],
)
def test_groups_and_reductions_are_validated(device, flags, capsys):
    shape = ["-m=300", "-n=64", "-k=64", "-warmup=0", "-repeat=1"]
    assert main(["run", *shape, f"-device={device}", *flags]) == 0
    assert "correct" in capsys.readouterr().out
