"""Ways to run one operator: each is `run(op, attributes, inputs) -> list of arrays`."""

import ctypes

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import unpool
from unpool import native, ops
from unpool.graph.nodes import make_node
from unpool.native import Role

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
PROVIDERS = [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
_GUARD, _POISON = 256, 0xA5


# The newest version for Python 3.10 is 1.23.
IS_OLD_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) <= (1, 23)


class Unsupported(Exception):
    """The back end cannot take this case, for the reason given."""


def to_torch(array, device="cpu"):
    raw = torch.from_numpy(np.ascontiguousarray(array).view(f"i{array.itemsize}"))
    return raw.to(device).view(getattr(torch, array.dtype.name))


def to_numpy(tensor):
    raw = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().numpy()
    return raw.view(str(tensor.dtype).removeprefix("torch."))


def onnx_type(array):
    return ir.DataType.from_numpy(array.dtype)


class _Buffer:
    """Poisoned memory between guard bytes, `offset` bytes past a well-aligned address."""

    def __init__(self, size, offset, device):
        self._memory = torch.full((size + 2 * _GUARD,), _POISON, dtype=torch.uint8, device=device)
        self._span = slice(_GUARD + offset, _GUARD + offset + size)
        self.address = self._memory.data_ptr() + self._span.start

    def write(self, array):
        self._memory[self._span] = torch.tensor(np.frombuffer(array.tobytes(), np.uint8))

    def read(self):
        memory = self._memory.cpu().numpy()
        for guard in memory[: self._span.start], memory[self._span.stop :]:
            assert (guard == _POISON).all(), "a kernel wrote outside its tensor"
        return memory[self._span]


def run_native(op, attributes, inputs, device="cpu", misaligned=False, channels_last=False):
    """The C API. `misaligned` starts each tensor one element past an aligned address."""
    node = native.Node(op, attributes)

    def is_moved(port):
        return channels_last and port.role is Role.VALUES

    def allocate(count, itemsize, where=device):
        return _Buffer(count * itemsize, itemsize * misaligned, where)

    buffers, given = [], []
    for port, array in zip(node.op.inputs, inputs, strict=False):
        if array is None:
            given.append(None)
            continue
        buffer = allocate(array.size, array.itemsize, "cpu" if port.role is Role.SIZE else device)
        buffer.write(np.moveaxis(array, 1, -1) if is_moved(port) else array)
        buffers.append(buffer)
        given.append(native.Tensor.of(buffer.address, onnx_type(array), array.shape))
    outputs = node.infer(given)
    results = [allocate(int(np.prod(t.shape)), ir.DataType(t.dtype).bitwidth // 8) for t in outputs]
    for tensor, buffer in zip(outputs, results, strict=True):
        tensor.data = buffer.address

    context = native.Context(stored_channels_last=channels_last)
    if device == "cuda":
        buffers.append(_Buffer(node.workspace_size(given, outputs), 4 * misaligned, device))
        context.cuda, context.workspace = 1, buffers[-1].address
        context.stream = torch.cuda.current_stream().cuda_stream
    node.run(given, outputs, context)
    if device == "cuda":
        native.synchronize(context.stream or 0)
    for buffer in buffers:
        buffer.read()

    arrays = []
    for port, tensor, buffer in zip(node.op.outputs, outputs, results, strict=False):
        flat, shape = buffer.read().view(ir.DataType(tensor.dtype).numpy()), tensor.shape
        if is_moved(port):
            arrays.append(np.moveaxis(flat.reshape(shape[0], *shape[2:], shape[1]), -1, 1))
        else:
            arrays.append(flat.reshape(shape))
    return arrays


def run_ops(op, attributes, inputs, device=None):
    """`unpool.ops`, on NumPy arrays or on torch tensors of a device."""
    if device is None:
        return list(ops.run(op, attributes, *inputs))
    ports = zip(native.table()[op].inputs, inputs, strict=False)
    tensors = [
        array if array is None or port.role is Role.SIZE else to_torch(array, device)
        for port, array in ports
    ]
    return [to_numpy(tensor) for tensor in ops.run(op, attributes, *tensors)]


def model_of(inputs, outputs, nodes):
    opsets = {"": 18, native.DOMAIN: native.OPSET}
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports=opsets, name="test")
    return ir.Model(graph, ir_version=10)


def graph_inputs(op, inputs, dynamic=False):
    """Named after the operator's ports."""
    values = []
    for port, array in zip(native.table()[op].inputs, inputs, strict=False):
        if array is None:
            values.append(None)
            continue
        shape = list(array.shape)
        if dynamic and port.role not in (Role.SIZE, Role.BIAS):
            shape = [f"{port.name}_{axis}" for axis in range(array.ndim)]
        kind = ir.TensorType(onnx_type(array))
        values.append(ir.Value(name=port.name, shape=ir.Shape(shape), type=kind))
    return values


def single_node_model(op, attributes, inputs, dynamic=False):
    values = graph_inputs(op, inputs, dynamic)
    node = make_node(op, values, attributes, name="node")
    for port, value in zip(native.table()[op].outputs, node.outputs, strict=False):
        value.name = port.name
    return model_of([value for value in values if value], node.outputs, [node])


def open_session(model, provider, provider_options=None):
    data = ir.to_proto(model).SerializeToString()
    chosen = (provider, provider_options) if provider_options else provider
    session = unpool.session(data, [chosen], optimize=False)
    assert session.get_providers()[0] == provider
    return session


def run_session(session, inputs):
    """Inputs in the graph's order. ONNX Runtime takes bfloat16 only in an OrtValue."""
    names = [value.name for value in session.get_inputs()]
    inputs = [array for array in inputs if array is not None]
    if inputs[0].dtype.name != "bfloat16":
        return session.run(None, dict(zip(names, inputs, strict=True)))
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    raw = [array.view(f"i{array.itemsize}") for array in inputs]
    feed = {n: wrap(r, int(onnx_type(a))) for n, r, a in zip(names, raw, inputs, strict=True)}
    outputs = []
    for value in session.run_with_ort_values(None, feed):
        outputs.append(array := np.empty(value.shape(), ir.DataType(value.element_type()).numpy()))
        if array.size:
            ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return outputs


def run_onnxruntime(op, attributes, inputs, provider=CPU, dynamic=False):
    model = single_node_model(op, attributes, inputs, dynamic)
    return run_session(open_session(model, provider), inputs)
