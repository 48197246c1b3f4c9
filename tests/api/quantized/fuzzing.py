"""A reader for the fuzzer. Its input is a config, and the type and shape of each tensor."""

import json
import math

import numpy as np

import epigemm as eg
from tests.api.quantized.checkpoints import WRITERS, Layer


def checkpoint(path):
    try:
        config, layouts = json.loads(path.read_bytes())
        tensors = {name: _tensor(*layout) for name, layout in layouts.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return
    w = eg.Quantized.from_checkpoint(tensors, config)
    assert w.dequantize().shape == w.shape
    eg.Problem.like(np.zeros((1, w.shape[-1]), np.float16), w.mT)


def _tensor(dtype, shape, values):
    if math.prod(x or 1 for x in map(abs, map(int, shape))) > 2**16:
        raise ValueError
    with np.errstate(all="ignore"):
        return np.resize(np.array(values, np.float64), shape).astype(dtype)


def _seed(tensors, config, _):
    def values(name, x):
        return (
            x.ravel()[: x.size if name.endswith(("g_idx", "shape")) else 2].astype(float).tolist()
        )

    layouts = {name: [x.dtype.name, x.shape, values(name, x)] for name, x in tensors.items()}
    return json.dumps([config, layouts]).encode()


CHECKPOINT_SEEDS = [_seed(*write(Layer(8, 96))) for write in WRITERS.values()]
