"""`epigemm cache`."""

from collections.abc import Sequence
from datetime import datetime

from epigemm.cli.flags import Flags
from epigemm.runtime.store import cache
from epigemm.runtime.store.artifact import Description
from epigemm.spec.errors import ArtifactError, UnavailableError, UsageError, not_one_of

_ACTIONS = {
    "info": "shows its folder and size",
    "list": "shows each kernel, the most recently used first",
    "prune": "removes the least recently used kernels",
    "clear": "removes every kernel",
}


def main(arguments: Sequence[str]) -> int:
    has_action = bool(arguments) and not arguments[0].startswith("-")
    action = arguments[0] if has_action else "info"
    summary = "; ".join(f"{name} {meaning}" for name, meaning in _ACTIONS.items())
    flags = Flags(f"epigemm cache [{'|'.join(_ACTIONS)}]", f"The cache of kernels: {summary}.")
    flags.flag("size", "what prune leaves at the most, as 500M (EPIGEMM_CACHE_SIZE, else 1G)")
    options = flags.read(arguments[has_action:])
    if options.size is not None and action != "prune":
        raise UsageError("-size is for prune, as in epigemm cache prune -size=500M")
    match action:
        case "info":
            print(f"{cache.cache_folder()}: {_count(cache.entries())}")
            print(f"The limit is {_size(cache.size_limit())} (EPIGEMM_CACHE_SIZE).")
        case "list":
            for entry in cache.entries():
                used = datetime.fromtimestamp(entry.last_used)
                print(f"{used:%Y-%m-%d %H:%M}  {_size(entry.size):>10}  {_contents(entry)}")
        case "prune":
            given = options.size
            _prune(cache.size_limit() if given is None else cache.read_size("size", given))
        case "clear":
            _prune(0)
        case _:
            raise not_one_of("the action", action, _ACTIONS)
    return 0


def _prune(limit: int) -> None:
    print(f"Removed {_count(cache.prune(limit))}")
    if sum(entry.size for entry in cache.entries()) > limit:
        raise UnavailableError(
            f"{cache.cache_folder()} still has {_count(cache.entries())}; check its permissions"
        )


def _contents(entry: cache.Entry) -> str:
    try:
        description = Description.read(entry.path)
    except (ArtifactError, OSError):
        return f"{entry.path.name} cannot be read"
    return f"{description.target}  {description.problem}  {description.config}"


def _count(entries: Sequence[cache.Entry]) -> str:
    return f"{len(entries)} kernel(s), {_size(sum(entry.size for entry in entries))}"


def _size(size: int) -> str:
    power = min(max((size.bit_length() - 1) // 10, 1), 3)
    return f"{size / 1024**power:.1f} {' KMG'[power]}iB"
