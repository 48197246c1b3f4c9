"""The artifact: a plain .vmfb, followed by a trailer that describes it.

    .vmfb | sources (zlib of JSON) | description (JSON) | two lengths, version | SHA-256 | magic

IREE ignores what follows a module. The checksum covers every byte before it.
"""

import hashlib
import json
import os
import struct
import zlib
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TypeVar, cast

from epigemm.runtime.store.files import read_at_most, write_atomically
from epigemm.spec.bindings import BindingTable, list_sizes, scratch_of_version_1
from epigemm.spec.config import Config, given_fields, most_slices
from epigemm.spec.errors import ArtifactError, brief, flaw_in_json
from epigemm.spec.problem import Problem
from epigemm.spec.routines import read_problem
from epigemm.spec.signature import Extents
from epigemm.spec.targets import target_named
from epigemm.spec.targets.cpu import host_l2_bytes
from epigemm.spec.targets.hardware import Target
from epigemm.spec.workspace import Formula, Workspace

# Version 2 added the names of the sizes that are passed at launch, and the workspace's formula.
FORMAT_VERSION = 2

_MAGIC = b"EPIGEMM\n"
_LENGTHS = struct.Struct("<QQI")  # of the sources and of the description, then the version
_SEAL_SIZE = hashlib.sha256().digest_size + len(_MAGIC)
_FOOTER_SIZE = _LENGTHS.size + _SEAL_SIZE
_MAX_BYTES = 2**28
# The extents that a launch chooses, and a problem does not have.
_CHOICES = ("split", "units", "swapped", "cache")


@dataclass(frozen=True)
class Resources:
    """The most that any of the kernels uses. A field is None if the assembly does not give it."""

    dispatches: int
    instruction: str | None = None  # the multiply-add of the main loop
    registers: int | None = None  # per thread
    shared_bytes: int | None = None  # LDS or shared memory, per workgroup
    scratch_bytes: int | None = None  # per thread
    occupancy: int | None = None  # waves per SIMD


@dataclass(frozen=True)
class Launch:
    """What it takes to launch one CUDA kernel without IREE."""

    name: str
    threads: int
    shared_bytes: int
    start: int  # of its PTX, within the assembly
    stop: int


@dataclass(frozen=True)
class _Line:
    """The workspace as version 1 recorded it: `fixed + per_row * M` bytes."""

    fixed: int
    per_row: int


_Record = TypeVar("_Record", Resources, Launch, _Line)


@dataclass(frozen=True)
class Description:
    problem: Problem
    config: Config
    target: Target
    resources: Resources
    scratch: Workspace
    versions: dict[str, str]
    launches: tuple[Launch, ...] = ()  # in order
    constants: tuple[str, ...] = ("m",)  # the extents that each kernel takes after its buffers

    @cached_property
    def bindings(self) -> BindingTable:
        return BindingTable(self.problem, self.target, self.scratch, self.constants)

    def launched(self, call: Extents, units: int, split: int | None = None) -> Extents:
        """Adds the launch's choices to a call's sizes. By default, K is split as in the config."""
        usual = most_slices(self.config)
        if self.problem.is_quantized:
            call = call.with_values(self.problem.scale_strides(call))
        cache = host_l2_bytes() if "cache" in self.constants else 0
        return call._replace(split=min(split or usual, usual), units=units, cache=cache)

    def to_json(self) -> bytes:
        document = {
            "problem": json.loads(self.problem.to_json()),
            "config": given_fields(self.config),
            "target": self.target.name,
            "resources": asdict(self.resources),
            "scratch": self.scratch.formula,
            "constants": self.constants,
            "versions": self.versions,
            "launches": [asdict(launch) for launch in self.launches],
        }
        return json.dumps(document).encode()

    @staticmethod
    def from_json(text: bytes, version: int, origin: object) -> "Description":
        try:
            document = json.loads(text)
            problem = read_problem(json.dumps(document["problem"]))
            target = target_named(document["target"])
            if version == 1:
                line = _checked(_Line(**document["workspace"]))
                scratch = scratch_of_version_1(problem, target, line.fixed, line.per_row)
                constants = ["m"]  # a kernel whose M is compiled in does not read it
            else:
                scratch, constants = Workspace.from_json(document["scratch"]), document["constants"]
            description = Description(
                problem,
                Config(**document["config"]),
                target,
                _checked(Resources(**document["resources"])),
                scratch,
                dict(document["versions"]),
                tuple(_checked(Launch(**launch)) for launch in document["launches"]),
                tuple(constants),
            )
            description._check_launch()
            return description
        except (
            ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError,
        ) as error:  # fmt: skip
            raise ArtifactError(
                f"{origin} has a description that cannot be read: {flaw_in_json(error)}"
            ) from None

    def _check_launch(self) -> None:
        """Refuses what would give a kernel the wrong arguments, or no room for its scratch."""
        needed, given = self.problem.launch_sizes, self.constants
        known = {*self.problem.ranges, *needed, *_CHOICES}
        known |= {*list_sizes(self.resources.dispatches)} if self.problem.listed else set()
        if len({*given}) < len(given) or not {*needed} <= {*given} <= known:
            raise ValueError(f"its kernels take {brief(given)}, but {brief([*needed])} are open")
        if strangers := {*_names_in(self.scratch.formula)} - known:
            raise ValueError(f"the workspace's size depends on {brief(min(strangers))}")
        call = self.launched(self.problem.typical, self.target.rates.units)
        for size in (self.scratch.bytes_for(call), self.bindings.workspace_bytes(call)):
            if not 0 <= size < 2**63:
                raise ValueError("the workspace's size is negative, or too large")

    @staticmethod
    def read(path: Path) -> "Description":
        """Reads only the trailer, which is enough for a search. Loading verifies the checksum."""
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _FOOTER_SIZE, 0))
            _, description, version = _sections(file.read(_FOOTER_SIZE), size, path)
            file.seek(description.start)
            text = file.read(description.stop - description.start)
            return Description.from_json(text, version, path)


class Artifact:
    """A compiled kernel, and all that is known about it. `eg.compile` makes one."""

    def __init__(self, content: bytes, origin: object = "the artifact") -> None:
        footer = content[-_FOOTER_SIZE:]
        self._sources, description, version = _sections(footer, len(content), origin)
        if content[-_SEAL_SIZE:] != _seal(content[:-_SEAL_SIZE]):
            raise ArtifactError(f"{origin} is damaged (its checksum is wrong); build it again")
        self._content, self._origin = content, origin
        self.description = Description.from_json(content[description], version, origin)

    @staticmethod
    def assemble(vmfb: bytes, description: Description, mlir: str, assembly: str) -> "Artifact":
        sources = zlib.compress(json.dumps({"mlir": mlir, "assembly": assembly}).encode())
        text = description.to_json()
        body = vmfb + sources + text + _LENGTHS.pack(len(sources), len(text), FORMAT_VERSION)
        return Artifact(body + _seal(body))

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Artifact":
        try:
            content = read_at_most(Path(path), _MAX_BYTES)
        except OSError as error:
            raise ArtifactError(f"cannot read {path}: {error.strerror}") from error
        if content is None:
            raise ArtifactError(
                f"{path} is larger than {_MAX_BYTES // 2**20} MiB, so it is not an epigemm "
                "artifact; build one with epigemm compile"
            )
        return Artifact(content, path)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self._content)

    def __bytes__(self) -> bytes:
        return self._content

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return Artifact, (self._content,)

    def __setstate__(self, state: dict[str, bytes]) -> None:
        """Release 0.1 pickled every attribute. Its targets are outdated, so only bytes count."""
        Artifact.__init__(self, state["_content"])

    def __repr__(self) -> str:
        return f"<Artifact {self.problem} for {self.target}: {self.config}>"

    @property
    def problem(self) -> Problem:
        return self.description.problem

    @property
    def config(self) -> Config:
        return self.description.config

    @property
    def target(self) -> str:
        return self.description.target.name

    @property
    def resources(self) -> Resources:
        return self.description.resources

    @property
    def mlir(self) -> str:
        """The MLIR that iree-compile was given."""
        return self._texts[0]

    @property
    def assembly(self) -> str:
        """The listing of each kernel: AMDGPU assembly, PTX, or the CPU's."""
        return self._texts[1]

    @property
    def vmfb(self) -> bytes:
        return self._content[: self._sources.start]

    @cached_property
    def _texts(self) -> tuple[str, str]:
        try:
            packed = self._content[self._sources]
            document = json.loads(zlib.decompressobj().decompress(packed, _MAX_BYTES))
            mlir, assembly = document["mlir"], document["assembly"]
            str.encode(mlir + assembly)  # raises for a value that is not text, or a lone surrogate
        except (zlib.error, ValueError, TypeError, KeyError, RecursionError) as error:
            raise ArtifactError(
                f"{self._origin} has sources that cannot be read: {error}"
            ) from None
        return mlir, assembly


def _checked(record: _Record) -> _Record:
    """Returns the record, if each field has its declared type and each number is a valid size."""
    for field in fields(record):
        value, kind = getattr(record, field.name), cast(type, field.type)
        if not isinstance(value, kind) or (isinstance(value, int) and not 0 <= value < 2**63):
            raise ValueError(f"{field.name} is {brief(value)}")
    return record


def _names_in(formula: Formula) -> list[str]:
    if isinstance(formula, tuple):
        return [name for operand in formula[1:] for name in _names_in(operand)]
    return [formula] if isinstance(formula, str) else []


def _seal(body: bytes) -> bytes:
    return hashlib.sha256(body).digest() + _MAGIC


def _sections(footer: bytes, size: int, origin: object) -> tuple[slice, slice, int]:
    """Where the sources and the description lie in a file of `size` bytes, and its version."""
    if len(footer) < _FOOTER_SIZE or not footer.endswith(_MAGIC):
        raise ArtifactError(
            f"{origin} is cut short, or is not an epigemm artifact; build one with epigemm compile"
        )
    sources_length, description_length, version = _LENGTHS.unpack_from(footer)
    if not 1 <= version <= FORMAT_VERSION:
        raise ArtifactError(
            f"{origin} has format version {version} and this epigemm reads up to "
            f"{FORMAT_VERSION}; it is damaged, or needs a newer epigemm"
        )
    end = size - _FOOTER_SIZE
    middle = end - description_length
    if middle - sources_length <= 0 or description_length > _MAX_BYTES:
        raise ArtifactError(f"{origin} is damaged (its lengths are wrong); build it again")
    return slice(middle - sources_length, middle), slice(middle, end), version
