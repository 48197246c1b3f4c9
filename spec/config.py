"""How a problem is computed: the pipeline and its tiling."""

from dataclasses import dataclass, fields, replace
from enum import StrEnum
from typing import Any

from epigemm.spec.errors import UsageError, UsageTypeError, brief, not_one_of
from epigemm.spec.limits import MAX_SPLIT_K, MAX_TAIL_SPLIT, whole_number


class Pipeline(StrEnum):
    """A way to run the main loop."""

    COMPUTE_V3 = "compute_v3"
    COMPUTE_V4 = "compute_v4"
    MEMORY = "memory"
    PINGPONG = "pingpong"
    SCHEDULED = "scheduled"
    DECODE = "decode"
    WGMMA = "wgmma"
    WGMMA_PINGPONG = "wgmma_pingpong"
    MMA = "mma"
    DATA_TILED = "data_tiled"
    LINALG = "linalg"
    UNFUSED = "unfused"

    @property
    def may_overwrite_d(self) -> bool:
        """Whether it reads each element of a D before it stores that element of the output.

        The pipelines that we schedule do. IREE is free to keep its accumulator in the output.
        """
        return self in (
            Pipeline.DATA_TILED, Pipeline.WGMMA, Pipeline.WGMMA_PINGPONG, Pipeline.SCHEDULED,
            Pipeline.DECODE, Pipeline.MMA,
        )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Config:
    """A request for a pipeline and its tiling, or the full record of those that a kernel has.

    The heuristic fills in each field left at None. A field that is given is honoured or refused.

    `tile` is a workgroup's (M, N, K) in elements, `waves` its (M, N) grid of waves, and
    `instruction` the (M, N, K) of the matrix instruction. Each may also be text, as "128x128x64".

    `split_k` cuts K into at most that many slices, which a second kernel adds; AMD's `decode`
    adds them itself. On Hopper, `tail_split` cuts only the tiles of a last wave that would leave
    SMs idle, within one launch.

    `tf32` lets NVIDIA's tensor cores multiply f32 factors, rounded to 11 significant bits.
    """

    pipeline: Pipeline | str | None = None
    tile: tuple[int, ...] | None = None
    waves: tuple[int, ...] | None = None
    instruction: tuple[int, ...] | None = None
    stages: int | None = None
    split_k: int | None = None
    batch_invariant: bool = False
    tail_split: int | None = None
    tf32: bool = False

    def __post_init__(self) -> None:
        def normalise(name: str, read: Any, *arguments: int) -> None:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, read(name, value, *arguments))

        normalise("pipeline", _pipeline)
        normalise("tile", _extents, 3)
        normalise("waves", _extents, 2)
        normalise("instruction", _extents, 3)
        normalise("stages", whole_number, 1, 64)
        normalise("split_k", whole_number, 1, MAX_SPLIT_K)
        normalise("tail_split", whole_number, 1, MAX_TAIL_SPLIT)
        for name in ("batch_invariant", "tf32"):
            if not isinstance(value := getattr(self, name), bool):
                raise UsageTypeError(f"{name} is {brief(value)}; give a bool")

    def __str__(self) -> str:
        def spell(value: Any) -> str:
            return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)

        return " ".join(f"{name}={spell(value)}" for name, value in given_fields(self).items())


def given_fields(config: Config) -> dict[str, Any]:
    """The fields that are set, by name. A config is stored in JSON in this form."""
    return {f.name: value for f in fields(config) if (value := getattr(config, f.name))}


def satisfies(config: Config, wanted: Config) -> bool:
    """Whether `config` has every field that `wanted` gives."""
    if config.pipeline is Pipeline.UNFUSED and wanted.pipeline is None:
        return False  # it exists to check the others, and is far too slow to stand in for them
    if config.tf32 and not wanted.tf32:
        return False  # it is less accurate than the caller expects
    if wanted.batch_invariant and (config.split_k or 1) != (wanted.split_k or 1):
        return False  # the kernels for other values of M would sum K in another order
    return given_fields(wanted).items() <= ({"tail_split": 1} | given_fields(config)).items()


def most_slices(config: Config) -> int:
    """The most slices that a config cuts K into, whether by `split_k` or by `tail_split`."""
    return max(config.split_k or 1, config.tail_split or 1)


def as_config(config: Config | None, split_k: int | None = None) -> Config:
    """The `config=` and `split_k=` arguments of a call, as one Config."""
    if config is None:
        config = Config()
    if not isinstance(config, Config):
        raise UsageTypeError(f"config is {brief(config)}; give an eg.Config")
    if split_k is None:
        return config
    if config.split_k not in (None, split_k):
        raise UsageError(f"split_k={split_k} contradicts config.split_k={config.split_k}; give one")
    return replace(config, split_k=split_k)


def _pipeline(name: str, value: Any) -> Pipeline:
    try:
        return Pipeline(str(value).strip().lower())
    except ValueError:
        raise not_one_of(name, value, Pipeline) from None


def _extents(name: str, value: Any, count: int) -> tuple[int, ...]:
    items = value
    if isinstance(value, str):
        words = [word.strip() for word in value.lower().replace(",", "x").split("x")]
        items = [int(word) for word in words] if all(map(_is_small_number, words)) else None
    if not isinstance(items, tuple | list) or len(items) != count:
        example = "x".join(["128", "128", "64"] if name == "tile" else ["2"] * count)
        raise UsageError(f"{name} is {brief(value)}; give {count} whole numbers, as {example}")
    return tuple(whole_number(f"each of {name}", item, 1, 2**16) for item in items)


def _is_small_number(word: str) -> bool:
    return word.isdecimal() and len(word) < 10
