"""Maps an artifact's CPU kernels into this process, so that they can be called without IREE."""

import ctypes
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.errors import ArtifactError, UnavailableError
from epigemm.spec.targets.cpu_launch import LAUNCH

_ELF = re.compile(rb"\x7fELF\x02\x01\x01\x00")  # 64 bits and little-endian
_SEGMENT_HEADERS = struct.Struct("<32xQ14xHH")  # their offset, size and count, in the ELF header
_SEGMENT = struct.Struct("<IIQQ8xQQ")
_LOAD, _DYNAMIC = 1, 2
_SYMBOLS, _RELOCATIONS, _RELOCATION_BYTES = 6, 7, 8  # tags of the dynamic segment
_FIRST_SYMBOL_VALUE = 32  # the offset of its address; the only one is IREE's query function
_LIBRARY_VERSION = 6
_QUERY = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.c_uint32, ctypes.c_void_p)


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    stored: int
    size: int


class Image:
    """One of IREE's executables: a shared object that needs no other. It is unmapped when dropped.

    The system's loader would need a file for each, in a folder that allows running programs.
    """

    def __init__(self, elf: memoryview) -> None:
        offset, step, count = _SEGMENT_HEADERS.unpack_from(elf)
        segments = [_Segment(*_SEGMENT.unpack_from(elf, offset + x * step)) for x in range(count)]
        loaded = [x for x in segments if x.kind == _LOAD]
        self._memory = memory = private_memory(max(x.address + x.size for x in loaded))
        for x in loaded:
            memory[x.address : x.address + x.stored] = elf[x.offset : x.offset + x.stored]
        [dynamic] = (elf[x.offset :][: x.stored] for x in segments if x.kind == _DYNAMIC)
        tags, base = dict(struct.iter_unpack("<QQ", dynamic)), address_of(memory)
        relocations = memory[tags[_RELOCATIONS] : tags[_RELOCATIONS] + tags[_RELOCATION_BYTES]]
        for place, addend in struct.iter_unpack("<Q8xq", relocations):  # all are relative
            struct.pack_into("<Q", memory, place, base + addend)
        mprotect = ctypes.CDLL(None, use_errno=True).mprotect
        length = ctypes.c_size_t(len(memory))
        if mprotect(ctypes.c_void_p(base), length, mmap.PROT_READ | mmap.PROT_EXEC):
            raise UnavailableError(f"cpu cannot load a kernel: {os.strerror(ctypes.get_errno())}")

        [query] = struct.unpack_from("<Q", memory, tags[_SYMBOLS] + _FIRST_SYMBOL_VALUE)
        header, _, _, exports, table = _QUERY(base + query)(_LIBRARY_VERSION, None)[:5]
        self.name = ((ctypes.c_char_p * 2).from_address(header)[1] or b"").decode()
        self.exports = [*(ctypes.c_size_t * (exports % 2**32)).from_address(table)]


_images: WeakKeyDictionary[Artifact, list[Image]] = WeakKeyDictionary()


def cpu_kernels(artifact: Artifact) -> list[Image]:
    """The kernels in the order of their launches, or none if only IREE can launch them.

    The first one also exports the launcher's routines.
    """
    if (images := _images.get(artifact)) is None:
        is_direct = sys.platform == "linux" and f"llvm.func @{LAUNCH}(" in artifact.mlir
        images = _images[artifact] = [*_in_order(artifact)] if is_direct else []
    return images


def _in_order(artifact: Artifact) -> Iterator[Image]:
    vmfb = artifact.vmfb
    images = {
        x.name: x for x in (Image(memoryview(vmfb)[y.start() :]) for y in _ELF.finditer(vmfb))
    }
    for name in re.findall(r"hal\.executable\.lookup device.* executable\(@(\w+)\)", artifact.mlir):
        if name not in images:
            raise ArtifactError(f"{artifact} lacks the code of its kernel {name}; build it again")
        yield images[name]


def private_memory(size: int) -> mmap.mmap:
    """Zeroed pages, which take no memory until they are written."""
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cpu cannot allocate {size} bytes") from error


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
