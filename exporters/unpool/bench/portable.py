"""Times portable files against the stock files that they come from, in plain ONNX Runtime."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch import nn

from unpool import models
from unpool.bench.networks import NETWORKS, Setting
from unpool.bench.timing import Call
from unpool.io import model_files
from unpool.ort.providers import PROVIDERS
from unpool.passes.convert import convert_model
from unpool.pytorch.exporting import export

_SECONDS, _LEAST_RUNS = 0.1, 5
_POOL_INPUT: tuple[int, ...] = (32, 256, 256)


def _pooled_convolutions() -> nn.Module:
    widths = (3, 32), (32, 64), (64, 128)
    return nn.Sequential(
        *(nn.Sequential(nn.Conv2d(*w, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for w in widths)
    )


def _chain_of_pools() -> nn.Module:
    pools = [nn.MaxPool2d(5, 1, 2)] * 3
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, 2, 1), *pools, nn.Conv2d(32, 32, 1), nn.Upsample(scale_factor=2)
    )


# Those of `NETWORKS` get half their size on each axis. The others spend much of their time pooling.
ALL_NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    **{
        name: (make, (c, *(n // 2 for n in sizes)))
        for name, (make, (c, *sizes)) in NETWORKS.items()
    },
    "small SegNet": (partial(models.SegNet, (32, 64, 128), (1, 1, 1)), (3, 256, 256)),
    "small ENet": (partial(models.ENet, dilations=[2]), (3, 256, 256)),
    "three convolutions with pools": (_pooled_convolutions, (3, 256, 256)),
    "two convolutions around three 5x5 pools": (_chain_of_pools, (3, 256, 256)),
}
# The window, the stride, the pad, and whether there are indices.
POOLS = {
    f"one {k}x{k} pool, stride {s}" + ", with indices" * indices: (k, s, p, indices)
    for indices in (False, True)
    for k, s, p in ((2, 2, 0), (3, 2, 1), (5, 1, 2))
}


@dataclass
class PortableTimes:
    """Microseconds for "stock", "from ours" and, unless it is the same file, "from stock"."""

    name: str
    setting: str
    times: dict[str, float]


def _converted(model: ir.Model, **options: Any) -> tuple[ir.Model, bool]:
    """Return a converted copy, and whether any node was replaced."""
    copy = model_files.load(model)
    return copy, bool(convert_model(copy, **options).replaced)


def _stock_export(name: str) -> ir.Model:
    make, shape = ALL_NETWORKS[name]
    free = dict.fromkeys([0, *range(2, len(shape) + 1)], torch.export.Dim.DYNAMIC)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stock.onnx")
        export(make().eval(), (torch.zeros(2, *shape),), path, ops=[], dynamic_shapes=[free])
        return ir.from_proto(onnx.load(path))


def _network_files(
    stock: ir.Model, shape: tuple[int, ...], setting: Setting
) -> dict[str, ir.Model]:
    stock = model_files.load(stock)
    if not setting.dynamic:
        stock.graph.inputs[0].shape = ir.Shape(shape)
    if setting.dtype != "float32":
        convert_model(stock, ops=[], precision=setting.dtype)
    files = {"stock": stock, "from ours": _converted(_converted(stock)[0], target="portable")[0]}
    from_stock, differs = _converted(stock, target="portable")
    return files | ({"from stock": from_stock} if differs else {})


def _pool_files(name: str, shape: tuple[int, ...], setting: Setting) -> dict[str, ir.Model]:
    """ONNX's node counts its indices across the planes, and converting it would keep that."""
    k, s, p, indices = POOLS[name]
    dtype, sizes = setting.dtype.removesuffix("32"), "nchw" if setting.dynamic else map(str, shape)
    ports = f"({dtype}[{','.join(sizes)}] x) => ({dtype}[] y{', int64[] i' * indices})"

    def model(op: str, attributes: str = "") -> ir.Model:
        return ir.from_onnx_text(
            f"""<ir_version: 10, opset_import: ["": 20, "ai.unpool": 1]> pool {ports} {{
                y{", i" * indices} = {op}<kernel_shape={[k] * 2}, strides={[s] * 2},
                    pads={[p] * 4}{attributes}>(x) }}"""
        )

    ours = model("ai.unpool.IndexedMaxPool", f", spatial_rank=2, return_indices={int(indices)}")
    return {"stock": model("MaxPool"), "from ours": _converted(ours, target="portable")[0]}


def _bound_call(model: ir.Model, shape: tuple[int, ...], device: str) -> Call:
    """Return a warmed-up run with default settings, whose input and outputs stay on the device."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    data = ir.to_proto(model).SerializeToString()
    session = onnxruntime.InferenceSession(data, options, [PROVIDERS[device]], enable_fallback=0)
    (port,) = model.graph.inputs
    assert port.dtype is not None
    x = np.random.default_rng(0).standard_normal(shape, np.float32).astype(port.dtype.numpy())
    x += 0  # which turns -0 into +0
    value, binding = onnxruntime.OrtValue.ortvalue_from_numpy(x, device), session.io_binding()
    binding.bind_ortvalue_input(port.name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, device)
    session.run_with_iobinding(binding)
    return lambda: (session.run_with_iobinding(binding), value)


def _times_in_turn(calls: Mapping[str, Call], clock: Callable[[], float]) -> dict[str, float]:
    """The calls take turns, so that other load on the machine leaves their ratios alone."""
    samples: list[np.ndarray] = []
    end = time.perf_counter() + _SECONDS
    while len(samples) < _LEAST_RUNS or time.perf_counter() < end:
        samples.append(np.diff([clock(), *((call(), clock())[1] for call in calls.values())]))
    return dict(zip(calls, (np.median(samples, axis=0) * 1e6).tolist(), strict=True))


def measure(name: str, settings: Iterable[Setting], device: str) -> Iterator[PortableTimes]:
    """Time one of `ALL_NETWORKS` or `POOLS` in each setting. On the CPU one thread runs."""
    if name in POOLS:
        files, sample = partial(_pool_files, name), _POOL_INPUT
    else:
        files, sample = partial(_network_files, _stock_export(name)), ALL_NETWORKS[name][1]
    clock = time.thread_time if device == "cpu" else time.perf_counter
    for setting in settings:
        shape = (setting.batch, *sample)
        calls = {kind: _bound_call(m, shape, device) for kind, m in files(shape, setting).items()}
        yield PortableTimes(name, str(setting), _times_in_turn(calls, clock))
