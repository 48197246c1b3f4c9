"""Extracts an artifact's GPU kernels for direct launches, and checks the sizes of their grids."""

import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.errors import ArtifactError, UsageError
from epigemm.spec.signature import Extents

_AMDGPU_ELF = re.compile(rb"\x7fELF\x02\x01\x01\x40")  # 64 bits, little-endian, for HSA
_SECTION_HEADERS = struct.Struct("<40xQ10xHH")  # their offset, size and count, in the ELF header
_BLOCK = re.compile(
    r"\.reqd_workgroup_size:\s+- (\d+)\s+- (\d+)\s+- (\d+).*?\.symbol:\s+(\w+)\.kd", re.DOTALL
)
_MOST_WORKGROUPS = (2**31 - 1, 2**16 - 1, 2**16 - 1)  # in x, y and z, for CUDA and HIP alike
_MOST_HIP_THREADS = 2**32 - 1  # on each axis, since a dispatch packet counts threads in 32 bits
_SATURATED = 2**32 - 1  # what a module gives for a count that does not fit in 32 bits


class GpuKernel(NamedTuple):
    name: str
    image: bytes  # PTX, or an AMDGPU code object
    block: tuple[int, ...]
    shared_bytes: int  # the dynamic part, which only CUDA kernels have


_kernels: WeakKeyDictionary[Artifact, list[GpuKernel]] = WeakKeyDictionary()


def gpu_kernels(artifact: Artifact) -> list[GpuKernel]:
    """The kernels in the order of their launches, or none if only IREE can launch them."""
    if (kernels := _kernels.get(artifact)) is None:
        read = _amd_kernels if artifact.description.target.driver == "hip" else _ptx_kernels
        kernels = _kernels[artifact] = read(artifact)
    return kernels


def _ptx_kernels(artifact: Artifact) -> list[GpuKernel]:
    images = [(x, artifact.assembly[x.start : x.stop]) for x in artifact.description.launches]
    return [GpuKernel(x.name, ptx.encode(), (x.threads, 1, 1), x.shared_bytes) for x, ptx in images]


def _amd_kernels(artifact: Artifact) -> list[GpuKernel]:
    """Finds the kernels in the module and the assembly, since the description has only CUDA's."""
    blocks = {name: tuple(map(int, block)) for *block, name in _BLOCK.findall(artifact.assembly)}
    images, kernels = list(_code_objects(artifact.vmfb)), []
    for name in re.findall(r"hal\.executable\.lookup device.* executable\(@(\w+)\)", artifact.mlir):
        image = next((x for x in images if f"\0{name}.kd\0".encode() in x), None)
        if not image or name not in blocks:
            raise ArtifactError(f"{artifact} lacks the code of its kernel {name}; build it again")
        kernels.append(GpuKernel(name, image, blocks[name], 0))
    return kernels


def _code_objects(vmfb: bytes) -> Iterator[bytes]:
    """The ELF code objects in a module. Each ends with its section headers, which give its size."""
    for header in _AMDGPU_ELF.finditer(vmfb):
        offset, size, count = _SECTION_HEADERS.unpack_from(vmfb, header.start())
        yield vmfb[header.start() : header.start() + offset + size * count]


def check_grids(artifact: Artifact, extents: Extents, grids: Sequence[Sequence[int]]) -> None:
    """Refuses a grid that the driver would refuse in the middle of a call, or would cut short."""
    limits: list[Sequence[int]] = [_MOST_WORKGROUPS] * len(grids)
    if artifact.description.target.driver == "hip":
        limits = [
            [min(n, _MOST_HIP_THREADS // x) for n, x in zip(_MOST_WORKGROUPS, block, strict=True)]
            for _, _, block, _ in gpu_kernels(artifact)
        ]
    for grid, limit in zip(grids, limits, strict=False):
        for axis, count, most in zip("xyz", grid, limit, strict=True):
            if count > most:
                needed = f"{count} or more" if count == _SATURATED else count
                raise UsageError(
                    f"{artifact.problem} is too large for one launch at M = {extents.m}: a kernel "
                    f"needs {needed} workgroups along {axis}, and {artifact.target} allows it "
                    f"{most}; split M or the batch over several calls"
                )
