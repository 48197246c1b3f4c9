"""Writes one layer of each format of checkpoint, from the format's description.

Each writer returns the tensors, the quantization_config and the [N, K] weight that they stand for.
"""

import ml_dtypes
import numpy as np

from tests.formats import decoded, table_of

FP8 = ml_dtypes.float8_e4m3fn


def words(codes, order=range(8), bits=4):
    """Packs the last axis into i32s. Field i of a word holds column `order[i]` of its own."""
    order = [*order][: 32 // bits]
    padded = np.zeros(
        (*codes.shape[:-1], -(-codes.shape[-1] // len(order)) * len(order)), np.uint32
    )
    padded[..., : codes.shape[-1]] = codes
    fields = (padded[..., x :: len(order)] << bits * i for i, x in enumerate(order))
    return sum(fields).astype(np.uint32).view(np.int32)


class Layer:
    def __init__(self, n=24, k=160, seed=0):
        self.n, self.k, self.generator = n, k, np.random.default_rng(seed)

    def codes(self, dtype, *batch):
        usable = np.flatnonzero(np.isfinite(table_of(dtype)))
        return self.generator.choice(usable, (*batch, self.n, self.k)).astype(np.uint8)

    def blocks(self, block, *batch):
        sizes = zip((self.n, self.k), block, strict=True)
        return (*batch, *(1 if x < 0 else -(-size // x) for size, x in sizes))

    def scales(self, block, dtype=np.float32, largest=0.02):
        return self.generator.uniform(largest / 4, largest, self.blocks(block)).astype(dtype)

    def bytes(self, low, high, block, *batch):
        return self.generator.integers(low, high, self.blocks(block, *batch), np.uint8)

    def fp8(self, scale_fmt=None):
        codes, scales = self.codes("f8e4m3fn"), self.scales((16, 128), largest=0.001)
        scales = np.exp2(np.rint(np.log2(scales))) if scale_fmt else scales
        config = {"quant_method": "fp8", "weight_block_size": [16, 128], "scale_fmt": scale_fmt}
        tensors = {"weight": codes.view(FP8), "weight_scale_inv": scales}
        return tensors, config, decoded(codes, scales, (16, 128), "f8e4m3fn")

    def awq(self):
        codes, scales, zeros = (
            self.codes("u4"),
            self.scales((1, 32), "f2"),
            self.bytes(0, 16, (1, 32)),
        )
        order = 0, 2, 4, 6, 1, 3, 5, 7
        tensors = {
            "qweight": words(codes.T, order),
            "qzeros": words(zeros.T, order),
            "scales": scales.T,
        }
        config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
        return tensors, config, decoded(codes, scales, (1, 32), "u4", "f16", zeros)

    def gptq(self, version="gptq", desc_act=False, symmetric=False, borrows=False):
        codes, scales = self.codes("u4"), self.scales((1, 64), "f2")
        zeros = self.bytes(*(8, 9) if symmetric else (0, 16), (1, 64))
        zeros[:2, 0] = 8 if symmetric else 0
        groups = np.arange(self.k, dtype=np.int32) // 64
        groups = self.generator.permutation(groups) if desc_act else groups
        stored = words(zeros.T - (version == "gptq") & 15)
        config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": desc_act}
        if borrows:
            stored = (words(zeros.T).view(np.uint32) - np.uint32(0x11111111)).view(np.int32)
            config["meta"] = {"quantizer": ["gptqmodel:7.3.0"]}
        tensors = {"qweight": words(codes).T, "qzeros": stored, "scales": scales.T, "g_idx": groups}
        weight = (codes.astype(float) - zeros[:, groups]) * scales[:, groups]
        return tensors, config | {"checkpoint_format": version}, weight

    def mxfp4(self):
        codes, scales = self.codes("f4e2m1", 3), self.bytes(118, 124, (1, 32), 3)
        blocks = words(codes).view(np.uint8).reshape(3, self.n, -1, 16)
        tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales}
        return tensors, {"quant_method": "mxfp4"}, decoded(codes, scales, (1, 32), "f4e2m1", "e8m0")

    def modelopt(self):
        codes, scales, whole = (
            self.codes("f4e2m1"),
            self.bytes(40, 127, (1, 16)),
            np.float32(2**-13),
        )
        tensors = {"weight": words(codes).view(np.uint8), "weight_scale": scales.view(FP8)}
        tensors |= {"weight_scale_2": np.array(whole), "input_scale": np.ones(())}
        weight = decoded(codes, scales, (1, 16), "f4e2m1", "f8e4m3fn", None, whole)
        return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, weight

    def compressed_bytes(self, dtype, strategy="channel"):
        block = {"channel": (1, -1), "tensor": (-1, -1), "block": (16, 64)}[strategy]
        codes, scales = self.codes(dtype), self.scales(block, ml_dtypes.bfloat16, 0.001)
        kind = "int" if dtype == "i8" else "float"
        tensors = {"weight": codes.view(np.int8 if kind == "int" else FP8)}
        tensors["weight_scale"] = scales.reshape(1) if strategy == "tensor" else scales
        config = compressed(f"{kind}-quantized", 8, kind, strategy, block_structure=[16, 64])
        return tensors, config, decoded(codes, scales, block, dtype, "bf16")

    def packed(self, symmetric=True, bits=4, actorder=False):
        codes = self.generator.integers(0, 2**bits, (self.n, self.k), np.uint8)
        scales, zeros = self.scales((1, 32), "f2", 0.3 / 2**bits), self.bytes(0, 2**bits, (1, 32))
        tensors = {"weight_packed": words(codes, bits=bits), "weight_scale": scales}
        tensors["weight_shape"], groups = np.array(codes.shape), np.arange(self.k) // 32
        if symmetric:
            zeros[...] = 2 ** (bits - 1)
        else:
            tensors["weight_zero_point"] = words(zeros.T, bits=bits).T
        if actorder:
            groups = tensors["weight_g_idx"] = self.generator.permutation(groups).astype(np.int32)
        config = compressed(
            "pack-quantized", bits, "int", "group", group_size=32, symmetric=symmetric
        )
        return tensors, config, (codes.astype(float) - zeros[:, groups]) * scales[:, groups]

    def compressed_nvfp4(self):
        own, _, weight = self.modelopt()
        tensors = {"weight_packed": own["weight"], "weight_scale": own["weight_scale"]}
        tensors["weight_global_scale"] = 1 / own["weight_scale_2"].reshape(1)
        config = compressed("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16)
        return tensors, config, weight

    def mxfp8(self):
        codes, scales = self.codes("f8e4m3fn"), self.bytes(112, 118, (1, 32))
        config = compressed("mxfp8-quantized", 8, "float", "group", group_size=32)
        weight = decoded(codes, scales, (1, 32), "f8e4m3fn", "e8m0")
        return {"weight": codes.view(FP8), "weight_scale": scales}, config, weight


def compressed(form, bits, kind, strategy, **scheme):
    scheme = {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True} | scheme
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


WRITERS = {
    "fp8": Layer.fp8,
    "fp8_ue8m0": lambda x: x.fp8("ue8m0"),
    "awq": Layer.awq,
    "gptq": Layer.gptq,
    "gptq_that_borrows": lambda x: x.gptq(borrows=True),
    "gptq_symmetric": lambda x: x.gptq(symmetric=True),
    "gptq_v2": lambda x: x.gptq("gptq_v2"),
    "gptq_desc_act": lambda x: x.gptq(desc_act=True),
    "mxfp4": Layer.mxfp4,
    "modelopt": Layer.modelopt,
    "float_channel": lambda x: x.compressed_bytes("f8e4m3fn"),
    "float_tensor": lambda x: x.compressed_bytes("f8e4m3fn", "tensor"),
    "float_block": lambda x: x.compressed_bytes("f8e4m3fn", "block"),
    "int_channel": lambda x: x.compressed_bytes("i8"),
    "packed": Layer.packed,
    "packed_zeros": lambda x: x.packed(symmetric=False),
    "packed_bytes": lambda x: x.packed(symmetric=False, bits=8),
    "packed_actorder": lambda x: x.packed(actorder=True),
    "compressed_nvfp4": Layer.compressed_nvfp4,
    "mxfp8": Layer.mxfp8,
}
