import shutil
import subprocess

import pytest


@pytest.fixture
def ptxas(needs, tmp_path):
    """Assembles one kernel, and returns the finished process."""
    needs(shutil.which("ptxas"), "ptxas, from the CUDA toolkit or the nvidia-cuda-nvcc wheel")

    def assemble(ptx, architecture):
        (tmp_path / "kernel.ptx").write_text(ptx)
        command = ["ptxas", f"-arch={architecture}", "-v", "kernel.ptx", "-o", "kernel.cubin"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return assemble
