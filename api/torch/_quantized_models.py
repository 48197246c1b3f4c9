"""`eg.torch.load_quantized`: fills a model from a quantised checkpoint's folder."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from epigemm._quantized.array import Quantized
from epigemm._quantized.checkpoints import Settings
from epigemm.runtime.store.files import user_path
from epigemm.spec.errors import UnavailableError, UsageError, UsageTypeError, brief
from epigemm.torch._linear import Linear
from epigemm.torch._quantized_experts import Readers, is_experts, read_experts

# A layer that has a tensor with one of these last names is quantised.
_SIGNS = re.compile(r"qweight|weight_packed|weight_scale(_inv)?|.*_blocks|.*_scale_inv")
_LAYERS = ("torch.nn.modules.linear.Linear", "transformers.pytorch_utils.Conv1D")
_MIXTRALS_BLOCK = ".block_sparse_moe."  # in its checkpoints; transformers 5 calls it mlp


def load_quantized(model: nn.Module, folder: str | os.PathLike[str]) -> nn.Module:
    """Loads a folder's config.json and safetensors into `model`, and returns it.

    Each quantised layer becomes an `eg.torch.Linear`, where that layer was, and transformers'
    experts become a module that calls `eg.torch.moe`. The other tensors are copied. Parameters on
    the meta device are made on the CPU. If this raises, `model` is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise UsageTypeError(f"model is {brief(model)}; give a torch.nn.Module")
    if not isinstance(folder, str | os.PathLike):
        raise UsageTypeError(f"folder is {brief(folder)}; give a path")
    path = user_path(os.fspath(folder))
    config, modules = _config_in(path), dict(model.named_modules(remove_duplicate=False))
    with ExitStack() as stack:
        readers = _named_as(_readers_in(path, stack), model, modules)
        layers = {
            name: _layer(name, modules, tensors, config)
            for name, tensors in _by_layer(readers, modules).items()
            if any(_SIGNS.fullmatch(x.rpartition(".")[2]) for x in tensors)
        }
        if not layers:
            raise UsageError(f"{path} has no quantised layer; load it as any other checkpoint")
        plain = _plain_tensors(model, readers, layers)
    for name, layer in layers.items():
        parent, _, last = name.rpartition(".")
        setattr(modules[parent], last, layer)
    for names, own, value in plain:
        _assign(modules, names, own, value)
    return model


def _json_in(path: Path) -> Settings:
    try:
        return Settings(json.loads(path.read_bytes()), str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from None


def _config_in(folder: Path) -> Mapping[str, Any]:
    config, own = _json_in(folder / "config.json"), folder / "hf_quant_config.json"
    if not config.get("quantization_config", None) and own.exists():  # as ModelOpt once wrote it
        return {"quant_method": "modelopt", **_json_in(own).values}
    return config.part("quantization_config").values


def _readers_in(folder: Path, stack: ExitStack) -> Readers:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise UnavailableError("load_quantized needs safetensors; install it with pip") from None
    files = sorted(folder.glob("*.safetensors"))
    if (index := folder / "model.safetensors.index.json").exists():
        listed = {*map(str, _json_in(index).part("weight_map").values.values())}
        if lacking := sorted(listed - {x.name for x in files}):
            raise UsageError(f"{index} lists {brief(lacking[0])}, which is not in that folder")
        files = [x for x in files if x.name in listed]
    if not files:
        raise UsageError(f"{folder} has no .safetensors file")
    readers: Readers = {}
    for path in files:
        try:
            file = stack.enter_context(safe_open(path, "pt"))
        except (SafetensorError, OSError) as error:
            raise UsageError(f"cannot read {path}: {error}") from None
        if twice := readers.keys() & {*(keys := file.keys())}:
            raise UsageError(f"{folder} has {brief(min(twice))} in two files; remove the stale one")
        readers |= {key: partial(file.get_tensor, key) for key in keys}
    return readers


def _named_as(readers: Readers, model: nn.Module, modules: Mapping[str, nn.Module]) -> Readers:
    """A checkpoint of a model with a head may fill the model without, and the other way round."""
    if not any(_MIXTRALS_BLOCK in f"{name}." for name in modules):
        readers = {key.replace(_MIXTRALS_BLOCK, ".mlp."): read for key, read in readers.items()}
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    has_head = any(key.startswith(prefix) for key in readers)
    if prefix == "." or has_head == (prefix[:-1] in modules):
        return readers
    if has_head:
        return {x.removeprefix(prefix): y for x, y in readers.items() if x.startswith(prefix)}
    return {prefix + key: read for key, read in readers.items()}


def _by_layer(readers: Readers, modules: Mapping[str, nn.Module]) -> dict[str, Readers]:
    """A checkpoint may have a layer for each expert, where the model has one module for all."""
    found: dict[str, Readers] = defaultdict(dict)
    for key, read in readers.items():
        name, owner = key.rpartition(".")[0], key.rsplit(".", 3)[0]
        name = owner if is_experts(modules.get(owner)) else name
        found[name][key.removeprefix(f"{name}.")] = read
    return found


def _layer(
    name: str, modules: Mapping[str, nn.Module], tensors: Readers, config: Mapping[str, Any]
) -> nn.Module:
    def decode(part: str, own: Readers) -> Quantized:
        given = {last: read() for last, read in own.items()}
        return Quantized.from_checkpoint(given, _config_for(f"{name}.{part}".rstrip("."), config))

    old = modules.get(name) if name else None
    if old is not None and is_experts(old):
        with _errors_in(name):
            return read_experts(old, tensors, decode).train(old.training)
    kind = f"{type(old).__module__}.{type(old).__name__}"
    if old is None or not (kind in _LAYERS or isinstance(old, Linear)):
        found = "no such layer" if old is None else f"a {type(old).__name__} there"
        raise UsageError(
            f"the checkpoint's {brief(name)} is quantised, but the model has {found}; "
            "load_quantized replaces only an nn.Linear, or the experts of transformers 5"
        )
    with _errors_in(name):
        w = decode("", tensors)
    shape = (
        (old.out_features, old.in_features)
        if isinstance(old, nn.Linear)
        else old.weight.shape[::-1]
    )
    if w.shape != shape:
        raise UsageError(
            f"the checkpoint's {name} has shape {w.shape}, and the model's {(*shape,)}"
        )
    device = "cpu" if old.weight.is_meta else old.weight.device
    bias = tensors["bias"]() if "bias" in tensors else None
    if old.bias is not None and bias is None:
        raise UsageError(f"the checkpoint has no {name}.bias")
    if old.bias is None and bias is not None:  # GPTQ's writers give every layer one
        bias = bias if bias.any() else None
    if bias is not None:
        like = bias if old.bias is None else old.bias
        bias = nn.Parameter(bias.to(device, like.dtype), like.requires_grad)
    options = {x: getattr(old, x) for x in ("epilogue", "out_dtype") if isinstance(old, Linear)}
    return Linear.from_quantized(w.to(device), bias, **options).train(old.training)


@contextmanager
def _errors_in(name: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, UsageTypeError) as error:
        raise type(error)(f"in {name}, {error}") from None


def _config_for(name: str, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Keeps only the config groups whose targets name this layer, if there are any."""
    if config.get("quant_method") != "compressed-tensors":
        return config

    def is_named(target: Any) -> bool:
        try:
            return target == name or bool(target[:3] == "re:" and re.match(target[3:], name))
        except (re.error, TypeError):
            raise UsageError(f"the target {brief(target)} is no name and no pattern") from None

    groups = Settings(config).part("config_groups").values
    targets = {x: Settings(y, "a config group").get("targets", []) for x, y in groups.items()}
    if not all(isinstance(x, list) for x in targets.values()):
        raise UsageError("the targets of a config group are not a list")
    chosen = [x for x in groups if any(map(is_named, targets[x]))]
    chosen = chosen or [x for x in groups if "Linear" in targets[x]] or [*groups]
    return {**config, "config_groups": {x: groups[x] for x in chosen}}


def _plain_tensors(
    model: nn.Module, readers: Readers, layers: Mapping[str, nn.Module]
) -> list[tuple[list[str], Tensor, Tensor]]:
    """The names of each other tensor of the model, which may be tied, that tensor and its value."""
    names: dict[int, list[str]] = defaultdict(list)
    state = model.state_dict(keep_vars=True)
    for key, x in state.items():
        if key.rpartition(".")[0] not in layers and isinstance(x, Tensor):
            names[id(x)].append(key)
    found = []
    for keys in names.values():
        if (key := next((x for x in keys if x in readers), "")) == "":
            raise UsageError(f"the checkpoint has no {keys[0]}, which the model has")
        own, value = state[key], readers[key]()
        is_codes = value.itemsize == 1 or not value.is_floating_point()
        if value.shape != own.shape or (is_codes and own.is_floating_point() and own.itemsize > 1):
            raise UsageError(
                f"the checkpoint's {key} is {value.dtype} {tuple(value.shape)}, and the model's is "
                f"{own.dtype} {tuple(own.shape)}"
            )
        found.append((keys, own, value))
    return found


def _assign(modules: Mapping[str, nn.Module], keys: list[str], own: Tensor, value: Tensor) -> None:
    if not own.is_meta:
        with torch.no_grad():
            own.copy_(value)
        return
    new = value.to(own.dtype)
    new = nn.Parameter(new, own.requires_grad) if isinstance(own, nn.Parameter) else new
    for parent, _, last in (key.rpartition(".") for key in keys):
        setattr(modules[parent], last, new)
