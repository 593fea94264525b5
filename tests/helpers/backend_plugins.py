"""Both TensorRT plugins' `enqueue` as back ends, driven by the test host in plugin_host.py.

A run makes the builder's calls, serializes the plugin, makes a new one from those fields, and
enqueues it: in the linear format, and in the channels-last one where the plugin offers it.

The GPU machine needs no TensorRT headers. Where they are present, configure with
`-DUNPOOL_TEST_HOST=ON` and CUDA on, install, and carry the `lib` folder: it then holds
libunpool_trt.so and libunpool_trt_host.so beside libunpool.so. `run_cpp` needs no more.
`run_python` also needs the package `tensorrt_lean`, for its
bindings: with its `_bindings` and `_libs` folders it is 15 MB of xz, to unpack onto PYTHONPATH.
"""

import math
from functools import partial

import numpy as np
import torch

from backends import Unsupported, _Buffer
from case import assert_same
from plugin_host import BUILD, RUNTIME, Format, Plugin, Spec, parser_fields, python_plugin_on_cpu
from unpool import native
from unpool.native import Role, faults
from unpool.trt.plugin import TYPES

PLUGIN_TYPES = [dtype.numpy() for dtype in TYPES.values()]


def split_size(op, inputs):
    """The tensor inputs, and the values of the shape input or None."""
    if native.table()[op].inputs[len(inputs) - 1].role is Role.SIZE:
        return inputs[:-1], inputs[-1]
    return inputs, None


def specs_of(op, tensors, format=Format.LINEAR):
    return [
        Spec(x.dtype.name, x.shape, format if port.role is Role.VALUES else Format.LINEAR)
        for port, x in zip(native.table()[op].inputs, tensors, strict=False)
    ]


def enqueue(plugin, tensors, inputs, outputs, workspace, device):
    """Run on poisoned buffers between guards. Raises a fault as `Engine` would."""
    buffers = []
    for spec in *inputs, *outputs:
        buffers.append(_Buffer(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize, 0, device))
    for buffer, spec, x in zip(buffers, inputs, tensors, strict=False):
        buffer.write(x if spec.format is Format.LINEAR else np.moveaxis(x, 1, -1))
    scratch = _Buffer(workspace, 0, device)
    arguments = inputs, outputs, [buffer.address for buffer in buffers], scratch.address
    if device == "cpu":
        with python_plugin_on_cpu():
            plugin.enqueue(*arguments, 0)
    else:
        torch.cuda.synchronize()
        stream = torch.cuda.Stream()
        with faults.thread_watch("kernels", "tensorrt"):
            plugin.enqueue(*arguments, stream.cuda_stream)
            stream.synchronize()
    scratch.read()
    results = []
    for buffer, (dtype, shape, format, *_) in zip(buffers[len(inputs) :], outputs, strict=True):
        flat = buffer.read().view(dtype)
        if format is Format.LINEAR:
            results.append(flat.reshape(shape))
        else:
            results.append(np.moveaxis(flat.reshape(shape[0], *shape[2:], shape[1]), -1, 1))
    return results


def run_fields(kind, device, op, fields, inputs):
    """`fields` are the parser's, or serialized ones."""
    if inputs[0].dtype not in PLUGIN_TYPES:
        raise Unsupported(f"TensorRT's plugins cannot take {inputs[0].dtype}")
    tensors, size = split_size(op, inputs)
    building, results = Plugin(kind, op, fields, BUILD), []
    for format in Format:
        specs = specs_of(op, tensors, format)
        outputs = building.outputs(specs, size)
        if building.supports(specs, outputs):
            workspace = building.configure(specs, outputs)
            running = Plugin(kind, op, building.serialize(), RUNTIME)
            results.append(enqueue(running, tensors, specs, outputs, workspace, device))
            assert_same(op, results[-1], results[0])
    return results[0]


def run(kind, device, op, attributes, inputs):
    return run_fields(kind, device, op, parser_fields(attributes), inputs)


run_cpp = partial(run, "cpp", "cuda")
run_python = partial(run, "python", "cuda")
