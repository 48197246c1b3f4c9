"""Builds the stand-in HIP library and connects it to the interpreter."""

import ctypes
import functools
import random
import subprocess
from contextlib import contextmanager
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_char,
    c_char_p,
    c_int,
    c_size_t,
    c_ssize_t,
    c_uint,
    c_void_p,
)
from pathlib import Path

import numpy as np

from .chips import CHIPS, Fault
from .launch import STEP_LIMIT, launch
from .listing import parse_kernel
from .memory import outside
from .native import c_compiler
from .program import Program


def build_library(folder, *, old=False):
    """Compiles libamdhip64.so into `folder`. An `old` one lacks a function that IREE needs."""
    library = Path(folder) / "libamdhip64.so"
    source = Path(__file__).with_name("hip.c")
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", *["-DOLD_ROCM"] * old]
    subprocess.run([c_compiler(), *flags, "-o", library, source], check=True)
    return library


@functools.lru_cache(maxsize=16)  # a kernel is often loaded by several tests in a row
def _program(listing, name, chip):
    return Program(parse_kernel(listing, name), chip)


class _Device(ctypes.Structure):
    _fields_ = (
        ("architecture", c_char * 64),
        ("compute_units", c_int),
        ("wave_size", c_int),
        ("lds_bytes", c_int),
    )


_Load = CFUNCTYPE(c_ssize_t, c_int, c_void_p, c_size_t)
_Find = CFUNCTYPE(c_ssize_t, c_ssize_t, c_char_p)
_Launch = CFUNCTYPE(None, c_ssize_t, POINTER(c_uint), POINTER(c_uint), c_size_t, POINTER(c_void_p))
_Copy = CFUNCTYPE(None, c_void_p, c_void_p, c_size_t, c_size_t)


class _Hooks(ctypes.Structure):
    _fields_ = (("load", _Load), ("find", _Find), ("launch", _Launch), ("copy", _Copy))


class Emulator:
    """The GPUs behind one copy of the library: `hip:0` is the first of `chips`, and so on."""

    def __init__(self, library, chips=None):
        self.chips = list(CHIPS.values() if chips is None else chips)
        self.launches = []
        self.streams = []  # that of each launch
        self.step_limit = STEP_LIMIT
        self.shuffle = random.Random(0).shuffle  # reorders the list of a launch's workgroups
        self._faults = []
        self._listings = {}  # a module's bytes -> its assembly
        self._handles = [None]
        self._graphs = {}  # a stream that is being captured -> its work so far

        self._library = ctypes.CDLL(str(library))
        self._library.emulator_allocation.restype = c_size_t
        self._devices = (_Device * len(self.chips))(
            *(
                ((c.name + c.features).encode(), c.compute_units, c.wave_size, c.lds_bytes)
                for c in self.chips
            )
        )
        self._hooks = _Hooks(
            _Load(self._recording_faults(self._load)),
            _Find(self._recording_faults(self._find)),
            _Launch(self._recording_faults(self._launch)),
            _Copy(self._recording_faults(self._copy)),
        )
        self._library.emulator_attach(self._devices, len(self.chips), ctypes.byref(self._hooks))

    def device(self, name):
        """The device that is the chip called `name`."""
        return f"hip:{[chip.name for chip in self.chips].index(name)}"

    def teach(self, vmfb, listing):
        """Says that `listing` is the assembly of the code objects in `vmfb`, before they load."""
        self._listings.pop(vmfb, None)
        self._listings[vmfb] = listing

    def check(self):
        """Raises the first fault since the last check. Faults happen on IREE's own threads."""
        faults, self._faults = self._faults, []
        if faults:
            raise faults[0]

    @contextmanager
    def capturing(self, stream):
        """Records the work that is put on `stream`, and gives a function that replays it."""
        graph = self._graphs[stream] = []
        self._library.hipStreamBeginCapture(c_void_p(stream))
        try:
            yield lambda: [work() for work in graph]
        finally:
            del self._graphs[stream]
            is_invalidated = self._library.hipStreamEndCapture()
        if is_invalidated:
            raise Fault("memory was allocated or freed during the capture, which invalidates it")

    def _recording_faults(self, function):
        def hook(*arguments):
            try:
                return function(*arguments)
            except Exception as fault:
                self._faults.append(fault)
                return 0

        return hook

    def _handle(self, value):
        self._handles.append(value)
        return len(self._handles) - 1

    def _load(self, device, address, size):
        chip, code_object = self.chips[device], ctypes.string_at(address, size)
        if code_object[48] != chip.elf_machine:  # the low byte of e_flags
            raise Fault(f"the code object is not for {chip.name}")
        for vmfb, listing in reversed(self._listings.items()):
            if code_object in vmfb:
                return self._handle((listing, chip))
        raise Fault("the emulator was not taught this code object's listing")

    def _find(self, module, name):
        listing, chip = self._handles[module]
        return self._handle(_program(listing, name.decode(), chip))

    def _enqueue(self, stream, work):
        if stream in self._graphs:
            self._graphs[stream].append(work)
        else:
            work()

    def _launch(self, function, grid, block, stream, pointers):
        program, grid, block = self._handles[function], tuple(grid[:3]), tuple(block[:3])
        values = [ctypes.string_at(pointers[i], x["size"]) for i, x in enumerate(program.arguments)]

        def run():
            allocations = {}
            for argument, value in zip(program.arguments, values, strict=True):
                if argument["value_kind"] == "global_buffer":
                    allocations |= self._allocation(int.from_bytes(value, "little"))
            options = self.step_limit, self.shuffle
            self.launches.append(launch(program, grid, block, values, allocations, *options))
            self.streams.append(stream)

        self._enqueue(stream, run)

    def _copy(self, destination, source, size, stream):
        def run():
            allocations = self._allocation(destination) | self._allocation(source)
            for low in (destination, source):
                if not any(0 <= low - at <= x.size - size for at, x in allocations.items()):
                    raise outside(allocations, low, low + size - 1)
            ctypes.memmove(destination, source, size)

        self._enqueue(stream, run)

    def _allocation(self, address):
        start = c_void_p()
        size = self._library.emulator_allocation(c_void_p(address), ctypes.byref(start))
        if not size:
            return {}
        return {start.value: np.frombuffer((c_char * size).from_address(start.value), np.uint8)}
