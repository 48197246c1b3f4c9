"""Reads one layer's weight from the tensors of a quantised checkpoint.

Each reader takes only what it knows the meaning of. Any other setting that would change the
weight is refused by its name.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epigemm._quantized import parts as _parts
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.limits import ceil_div, whole_number
from epigemm.spec.quantization import WHOLE, Block, block_count, read_block

Array = NDArray[Any]

_FLOATS = ("float32", "float16", "bfloat16")
_FP8, _EXPONENTS = ("float8_e4m3fn", "float8_e4m3fnuz"), ("uint8", "float8_e8m0fnu")
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # the one that holds each of eight columns
_CHANGE_THE_PRODUCT = ("pre_quant_scale", "svdquant_lora_a", "bitmask", "meta")
_REQUIRED = object()
_HOST = np.empty(0)


class Weight(NamedTuple):
    """A layer's arrays on the host, as `eg.Quantized` takes them."""

    codes: Array
    scales: Array
    block: Block
    dtype: str | None = None
    zeros: Array | None = None
    tensor_scale: Array | None = None
    columns: int | None = None  # K, which may leave the last nibble unused
    order: Array | None = None  # the true column of each stored one


class Settings:
    """A part of a quantization_config. `name` says which, for messages."""

    def __init__(self, values: Any, name: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise UsageTypeError(f"{name} is {brief(values)}; give a dict, as config.json has it")
        self.values, self.name = values, name

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.values.get(key)) is None and default is _REQUIRED:
            raise UsageError(f"{self.name} has no {key}")
        return default if value is None else getattr(value, "value", value)  # it may be an enum

    def one_of(self, key: str, choices: Iterable[Any], default: Any = _REQUIRED) -> Any:
        value, known = self.get(key, default), [*choices]
        for choice in known:
            is_text = isinstance(value, str) and value.lower() == str(choice).lower()
            if type(value) is type(choice) and (is_text or value == choice):
                return choice
        listed = ", ".join(map(str, known))
        raise UsageError(f"{self.name} has {key}={brief(value)}; epigemm reads {listed}")

    def refuse(self, *keys: str) -> None:
        for key in keys:
            if value := self.get(key, None):
                raise UsageError(f"{self.name} has {key}={brief(value)}, which epigemm lacks")

    def group(self, default: Any = _REQUIRED) -> Block:
        size = whole_number(f"group_size of {self.name}", self.get("group_size", default), WHOLE)
        if not size:
            raise UsageError(f"{self.name} has group_size=0; give a length, or -1 for all of K")
        return 1, size

    def part(self, key: str) -> "Settings":
        return Settings(self.get(key), f"{self.name}.{key}" if key.isidentifier() else self.name)


class _Tensors:
    """Gives a layer's arrays on the host, checked, and remembers one to show where they were."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, Mapping):
            raise UsageTypeError(f"tensors is {brief(given)}; give a dict of one layer's arrays")
        self.given, self.home = given, None
        for name in _CHANGE_THE_PRODUCT:
            if name in self:
                raise UsageError(f"tensors has {name}, which is of a format that epigemm lacks")

    def __contains__(self, name: str) -> bool:
        return self.given.get(name) is not None

    def take(self, name: str, types: Sequence[str], shape: Sequence[int] | None = None) -> Array:
        """With no `shape`, it is a matrix or a stack of them."""
        array = self.anything(name, types)
        if shape is None and array.ndim not in (2, 3):
            raise UsageError(f"{name} has shape {array.shape}; it must be a matrix, or a stack")
        if shape is not None and array.shape != (*shape,):
            raise UsageError(
                f"{name} has shape {array.shape}, but the config and the other tensors call for "
                f"{(*shape,)}"
            )
        return array

    def anything(self, name: str, types: Sequence[str]) -> Array:
        if name not in self:
            raise UsageError(f"tensors has no {name}, only {brief([*self.given])}")
        own = _parts.adopted(self.given[name], name)
        if (dtype := str(own.dtype).removeprefix("torch.")) not in types:
            raise UsageTypeError(f"{name} is {dtype}; in this format it is {' or '.join(types)}")
        self.home = own if self.home is None else self.home
        return np.asarray(_parts.beside(_HOST, own, name, may_move=True))

    def scales(self, name: str, types: Sequence[str], shape: Sequence[int], block: Block) -> Array:
        """The scales of a weight with this shape."""
        if block == (WHOLE, WHOLE):
            return self.for_each_matrix(name, types, shape)[..., None, None]
        return self.take(name, types, (*shape[:-2], *map(block_count, shape[-2:], block)))

    def for_each_matrix(self, name: str, types: Sequence[str], shape: Sequence[int]) -> Array:
        array, batch = self.anything(name, types), (*shape[:-2],)
        if array.size != 1 and array.shape not in [(*batch, *[1] * x) for x in range(3)]:
            raise UsageError(f"{name} has shape {array.shape}; it must be one number for a matrix")
        return array.reshape(batch) if array.size != 1 else np.full(batch, array.flat[0])


def read_weight(tensors: Mapping[str, Any], quantization_config: Any) -> tuple[Weight, Any]:
    """The weight, and one of the arrays that it was read from."""
    given, to_dict = _Tensors(tensors), getattr(quantization_config, "to_dict", None)
    config = Settings(to_dict() if to_dict else quantization_config)
    weight = _READERS[config.one_of("quant_method", _READERS)](given, config)
    return weight, given.home


def _fp8(tensors: _Tensors, config: Settings) -> Weight:
    config.one_of("fmt", ["e4m3"], "e4m3")
    config.one_of("scale_fmt", ["float", "ue8m0"], "float")
    codes = tensors.take("weight", _FP8)
    if config.get("weight_block_size", None) is None and "weight_scale" in tensors:
        name, block = "weight_scale", (WHOLE, WHOLE)
    else:  # this scale multiplies, despite its name
        name, block = (
            "weight_scale_inv",
            read_block(config.get("weight_block_size"), "weight_block_size"),
        )
    return Weight(codes, tensors.scales(name, (*_FLOATS, *_EXPONENTS), codes.shape, block), block)


def _awq(tensors: _Tensors, config: Settings) -> Weight:
    config.one_of("bits", [4])
    config.one_of("zero_point", [True], True)
    for key in ("version", "format"):
        config.one_of(key, ["gemm"], "gemm")
    config.one_of("backend", ["autoawq", "auto"], "auto")

    def columns(words: Array) -> Array:
        nibbles = _nibbles(words)
        return nibbles.reshape(*words.shape, 8)[..., _AWQ_NIBBLES].reshape(nibbles.shape)

    codes, block = columns(tensors.take("qweight", ["int32"])), config.group()
    *batch, k, n = codes.shape
    groups = *batch, block_count(k, block[1])
    zeros = columns(tensors.take("qzeros", ["int32"], (*groups, n // 8)))
    scales = tensors.take("scales", _FLOATS, (*groups, n))
    codes, scales, zeros = (x.swapaxes(-1, -2) for x in (codes, scales, zeros))
    return _of_unsigned(codes, scales, zeros, block)


def _gptq(tensors: _Tensors, config: Settings) -> Weight:
    config.one_of("bits", [4])
    config.one_of("pack_dtype", ["int32"], "int32")
    config.refuse("is_marlin_format", "rotation", "adapter")
    if not all(
        str(x).startswith("-:") for x in Settings(config.get("dynamic", {}), "dynamic").values
    ):
        config.refuse("dynamic")  # it changes the settings of some layers
    usual = config.one_of("format", ["gptq", "gptq_v2"], "gptq")
    version = config.one_of("checkpoint_format", ["gptq", "gptq_v2"], usual)
    codes, block = _nibbles(tensors.take("qweight", ["int32"]).swapaxes(-1, -2)), config.group()
    *batch, n, k = codes.shape
    groups = *batch, block_count(k, block[1])
    words = tensors.take("qzeros", ["int32"], (*groups, ceil_div(n, 8)))
    # The first format stores z - 1. GPTQModel subtracts from whole words, so a 0 borrows.
    if version == "gptq" and "gptqmodel" in str(config.get("meta", "")).lower():
        zeros = _nibbles(words.view(np.uint32) + np.uint32(0x11111111))
    else:
        zeros = _nibbles(words) + (version == "gptq") & 15
    scales = tensors.take("scales", _FLOATS, (*groups, n))
    is_needed = config.one_of("desc_act", [False, True], False) or "g_idx" in tensors
    order = _order(tensors, "g_idx", codes.shape, block) if is_needed else None
    return _of_unsigned(
        codes, scales.swapaxes(-1, -2), zeros[..., :n].swapaxes(-1, -2), block, order
    )


def _mxfp4(tensors: _Tensors, config: Settings) -> Weight:
    names = [x for x in tensors.given if isinstance(x, str) and x.endswith("blocks")]
    if len(names) != 1:
        raise UsageError(
            f"tensors has {brief([*tensors.given])}; give one weight's NAME_blocks and NAME_scales"
        )
    blocks = tensors.anything(names[0], ["uint8"])
    if blocks.ndim not in (3, 4) or blocks.shape[-1] != 16:
        raise UsageError(f"{names[0]} has shape {blocks.shape}; it must be [E, N, K / 32, 16]")
    scales = tensors.take(f"{names[0].removesuffix('blocks')}scales", _EXPONENTS, blocks.shape[:-1])
    codes = blocks.reshape(*blocks.shape[:-2], 16 * blocks.shape[-2])
    return Weight(codes, scales, block=(1, 32), dtype="f4e2m1")


def _modelopt(tensors: _Tensors, config: Settings) -> Weight:
    config = config.part("quantization") if "quantization" in config.values else config
    config.one_of("quant_algo", ["NVFP4", "W4A16_NVFP4"])
    codes = tensors.take("weight", ["uint8"])
    whole = tensors.for_each_matrix("weight_scale_2", _FLOATS, codes.shape)
    return _of_fp4(tensors, codes, config.group(16), _FP8[:1], whole)


def _of_fp4(
    tensors: _Tensors, codes: Array, block: Block, types: Sequence[str], whole: Array | None
) -> Weight:
    scales = tensors.scales("weight_scale", types, (*codes.shape[:-1], 2 * codes.shape[-1]), block)
    return Weight(_aligned(codes), scales, block, dtype="f4e2m1", tensor_scale=whole)


def _compressed_tensors(tensors: _Tensors, config: Settings) -> Weight:
    """The config may have several schemes. Exactly one of them must fit this layer's tensors."""
    config.refuse("transform_config")
    Settings(config.get("sparsity_config", {}), "sparsity_config").one_of(
        "format", ["dense"], "dense"
    )
    groups, schemes = config.part("config_groups"), {}
    for name in groups.values:
        group = Settings(groups.get(name), f"the config group {brief(name)}")
        if group.get("weights", None):
            form = (group if group.get("format", None) else config).one_of("format", _FORMATS)
            scheme = Settings(group.get("weights"), f"the weights of {group.name}")
            schemes[repr([form, *(scheme.get(x, None) for x in _SCHEME)])] = form, scheme
    found, refusals = [], [UsageError("quantization_config has no config group with weights")]
    for form, scheme in schemes.values():
        try:
            found.append(_FORMATS[form](tensors, scheme))
        except (UsageError, UsageTypeError) as refusal:
            refusals.append(refusal)  # type: ignore[arg-type]
    if len(found) > 1:
        raise UsageError(
            "several of quantization_config's config_groups fit these tensors; keep only this "
            "layer's, or use eg.torch.load_quantized"
        )
    if not found:
        raise refusals[min(len(refusals) - 1, 1)]
    return found[0]


_SCHEME = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure")


def _block_of(scheme: Settings) -> Block:
    strategy = scheme.one_of("strategy", ["tensor", "channel", "group", "tensor_group", "block"])
    if strategy == "block":
        return read_block(scheme.get("block_structure"), "block_structure")
    return {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE)}.get(strategy) or scheme.group()


def _check_codes(scheme: Settings, bits: int, kind: str) -> None:
    scheme.one_of("num_bits", [bits])
    scheme.one_of("type", [kind], kind)
    scheme.one_of("symmetric", [True, False] if kind == "int" else [True], True)


def _bytes(kind: str, scale_types: Sequence[str]) -> Callable[[_Tensors, Settings], Weight]:
    def read(tensors: _Tensors, scheme: Settings) -> Weight:
        _check_codes(scheme, 8, kind)
        codes, block = (
            tensors.take("weight", ["int8"] if kind == "int" else _FP8),
            _block_of(scheme),
        )
        scales, zeros = tensors.scales("weight_scale", scale_types, codes.shape, block), None
        if not scheme.get("symmetric", True):
            zeros = tensors.scales("weight_zero_point", ["int8"], codes.shape, block)
        order = _order_if_given(tensors, codes.shape, block)
        codes = codes if order is None else _parts.aligned(codes[..., order])
        return Weight(codes, scales, block, zeros=zeros, order=order)

    return read


def _packed(tensors: _Tensors, scheme: Settings) -> Weight:
    """Its codes are signed ones plus half their range, and so are its zero points."""
    _check_codes(scheme, bits := scheme.one_of("num_bits", [4, 8]), "int")
    words, block, per_word = tensors.take("weight_packed", ["int32"]), _block_of(scheme), 32 // bits
    *batch, n, _ = words.shape
    k = words.shape[-1] * per_word
    if "weight_shape" in tensors:
        stated = tensors.anything("weight_shape", ["int64", "int32"]).ravel().tolist()
        if len(stated) < 2 or stated[-2] != n or not k - per_word < stated[-1] <= k:
            raise UsageError(
                f"weight_shape is {brief(stated)}, but weight_packed has shape {words.shape}"
            )
        k = max(stated[-1], 0)
    unpacked = _nibbles if bits == 4 else _as_bytes
    codes = unpacked(words)[..., :k]
    scales = tensors.scales("weight_scale", _FLOATS, codes.shape, block)
    zeros: Array = np.full(scales.shape, 2 ** (bits - 1), np.uint8)
    if "weight_zero_point" in tensors or not scheme.get("symmetric", True):
        scheme.one_of("strategy", ["group", "channel"])
        shape = *batch, ceil_div(n, per_word), scales.shape[-1]
        lines = unpacked(tensors.take("weight_zero_point", ["int32"], shape).swapaxes(-1, -2))
        zeros = lines[..., :n].swapaxes(-1, -2)
    order = _order_if_given(tensors, codes.shape, block)
    if bits == 4:
        return _of_unsigned(codes, scales, zeros, block, order)
    codes, zeros = (
        (x ^ 0x80).view(np.int8) for x in (codes if order is None else codes[..., order], zeros)
    )
    weight = Weight(_parts.aligned(codes), scales, block, zeros=zeros if zeros.any() else None)
    return weight._replace(order=order)


def _packed_nvfp4(tensors: _Tensors, scheme: Settings) -> Weight:
    _check_codes(scheme, 4, "float")
    codes = tensors.take("weight_packed", ["uint8"])
    with np.errstate(all="ignore"):  # this global scale divides, where ModelOpt's multiplies
        whole = 1 / tensors.for_each_matrix("weight_global_scale", _FLOATS, codes.shape).astype(
            np.float32
        )
    return _of_fp4(tensors, codes, _block_of(scheme), _FP8[:1], whole)


def _packed_mxfp4(tensors: _Tensors, scheme: Settings) -> Weight:
    _check_codes(scheme, 4, "float")
    codes = tensors.take("weight_packed", ["uint8"])
    return _of_fp4(tensors, codes, _block_of(scheme), _EXPONENTS, None)


def _as_bytes(words: Array) -> Array:
    return np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)


def _nibbles(words: Array) -> Array:
    """The unsigned 4-bit numbers of each row of words, from the lowest nibble up."""
    stored = _as_bytes(words)
    nibbles = np.empty((*stored.shape[:-1], 2 * stored.shape[-1]), np.uint8)
    nibbles[..., 0::2], nibbles[..., 1::2] = stored & 15, stored >> 4
    return nibbles


def _aligned(codes: Array) -> Array:
    return codes if codes.shape[-1] % _parts.LINE_ALIGNMENT == 0 else _parts.aligned(codes)


def _of_unsigned(
    codes: Array, scales: Array, zeros: Array, block: Block, order: Array | None = None
) -> Weight:
    """Takes [N, K] codes, one to a byte. If each zero point is 8, they become i4 with none."""
    codes, k, is_symmetric = (
        codes if order is None else codes[..., order],
        codes.shape[-1],
        (zeros == 8).all(),
    )
    stored = _parts.empty(codes, (*codes.shape[:-1], ceil_div(k, 2)), "R", _parts.LINE_ALIGNMENT)
    stored[...] = codes[..., 0::2]
    stored[..., : k // 2] |= codes[..., 1::2] << 4
    if (
        k % 2 and block_count(k + 1, block[1]) > scales.shape[-1]
    ):  # for the nibble that fills a byte
        scales, zeros = (np.concatenate([x, x[..., -1:]], -1) for x in (scales, zeros))
    if is_symmetric:
        stored ^= 0x88
        weight = Weight(stored, scales, block, dtype="i4")
    else:
        weight = Weight(stored, scales, block, dtype="u4", zeros=zeros)
    return weight._replace(columns=k, order=order)


def _order_if_given(tensors: _Tensors, shape: Sequence[int], block: Block) -> Array | None:
    name = "weight_g_idx"
    if name not in tensors or (tensors.anything(name, ["int32", "int64"]) == -1).all():
        return None  # compressed-tensors fills it with -1 until it has one
    return _order(tensors, name, shape, block)


def _order(tensors: _Tensors, name: str, shape: Sequence[int], block: Block) -> Array | None:
    """The order of K that makes each group consecutive, or None if they are so already."""
    k, groups = shape[-1], tensors.anything(name, ["int32", "int64"])
    if groups.shape not in [(k,), (*shape[:-2], k)]:
        raise UsageError(f"{name} has shape {groups.shape}, but K is {k}")
    if not groups.size:
        return None
    if (groups != (groups := groups.reshape(-1, k)[0])).any():
        raise UsageError(f"{name} differs between the experts of a stack; read them one by one")
    order = np.argsort(groups, kind="stable")
    if (groups[order] != np.arange(k) // (k if block[1] == WHOLE else block[1])).any():
        raise UsageError(f"{name} is {brief(groups)}, whose groups are not of the size {block[1]}")
    return order if (order != np.arange(k)).any() else None


_READERS: dict[str, Callable[[_Tensors, Settings], Weight]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
_FORMATS: dict[str, Callable[[_Tensors, Settings], Weight]] = {
    "float-quantized": _bytes("float", _FLOATS),
    "int-quantized": _bytes("int", _FLOATS),
    "pack-quantized": _packed,
    "nvfp4-pack-quantized": _packed_nvfp4,
    "mxfp4-pack-quantized": _packed_mxfp4,
    "mxfp8-quantized": _bytes("float", _EXPONENTS),
}
