"""One test case: a short description, from which inputs and expected outputs are made on demand."""

import math
import zlib
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

import reference

DTYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f64": np.float64,
    "u8": np.uint8,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
}
# Which axis of [N, C, spatial...] is stored last.
LAYOUTS = {"nchw": None, "nhwc": 1, "chwn": 0}
FILLS = ("normal", "ties", "special", "lowest", "rare")
_SPECIAL = (np.nan, -np.nan, np.inf, -np.inf, -np.inf, 0.0, -0.0, 0.0, -0.0, 6e-8, -1e-40)
_WINDOW = ("kernel_shape", "strides", "pads", "dilations")


def _values(rng, shape, dtype, fill):
    count = math.prod(shape)
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, count, dtype, endpoint=True)
        edges = [limits.min, limits.min, limits.max, limits.max - 1, 0]
        lowest = limits.min
    else:
        values, edges, lowest = rng.standard_normal(count), _SPECIAL, -np.inf
    if fill == "ties":
        values = rng.integers(-1, 2, count)
    elif fill == "special":
        unusual = rng.choice(np.array(edges, values.dtype), count)
        values = np.where(rng.random(count) < 0.4, unusual, values)
    elif fill == "lowest":
        values[rng.random(count) < 0.9] = lowest
    elif fill == "rare" and count:  # one NaN or -0, which a kernel's fast path must not overlook
        values = np.minimum(values, 0)
        values[rng.integers(count)] = (edges[0], -0.0)[rng.integers(2)]
    return values.astype(dtype).reshape(shape)


@dataclass(frozen=True)
class Case:
    """`shape` and `settings` are the channels-first input and the attributes of the forward
    operator, or for an unpool those of the pool before it."""

    op: str
    shape: tuple[int, ...]
    settings: dict
    type: str = "f32"
    layout: str = "nchw"
    fill: str = "normal"
    indices: str = "pooled"  # an unpool also takes "permuted" and "repeated" ones
    size_input: bool = False
    window_attributes: bool = True  # of an unpool
    data: tuple = field(default=(), repr=False)  # the first input, in place of random values
    seed: int = 0

    @property
    def id(self):
        words = [self.op, "x".join(map(str, self.shape)), self.type, self.layout, self.fill]
        for name, value in self.settings.items():
            if name != "spatial_rank":
                words.append(name[:3] + ",".join(f"{v:g}" for v in np.ravel(value)))
        words += [self.indices] * (self.indices != "pooled") + ["sized"] * self.size_input
        return "-".join(words + ["windowless"] * (not self.window_attributes))

    @property
    def dtype(self):
        return np.dtype(DTYPES[self.type])

    @property
    def is_nchw(self):
        """Whether the tensors are exactly [N, C, spatial...]."""
        return self.layout == "nchw" and len(self.shape) == self.settings["spatial_rank"] + 2

    @property
    def attributes(self):
        attributes = self._with_size()
        if self.size_input:
            attributes.pop("output_size", None)
        return attributes

    @property
    def inputs(self):
        rng = np.random.default_rng([zlib.crc32(self.id.encode()), self.seed])
        backward = self._is_backward and self.op != "IndexedUnpoolGrad"
        shape = self._stored(self._forward_size() if backward else self._size)
        inputs = [_values(rng, shape, self.dtype, self.fill)]
        if self.data:
            inputs = [np.array(self.data, self.dtype).reshape(shape)]
        if self.op.startswith("Bias"):
            channels = shape[-1 if self._inner else -1 - len(self._size)]
            inputs.append(_values(rng, [channels], self.dtype, self.fill))
        if self._is_backward and "pool" in self.op.lower() and "Avg" not in self.op:
            inputs.append(self._indices(rng))
        if self.size_input and "output_size" in (attributes := self._with_size()):
            inputs.append(np.array(reference.given_size(attributes, self._size), np.int64))
        return inputs

    @property
    def expected(self):
        return reference.run(self.op, self.attributes, self.inputs)

    def check(self, run, payloads=True):
        """Assert that a back end gives the expected outputs."""
        inputs = self.inputs
        expected = reference.run(self.op, self.attributes, inputs)
        assert_same(self.op, run(self.op, self.attributes, inputs), expected, payloads)

    @property
    def _is_backward(self):
        return self.op.endswith(("Grad", "Unpool"))

    @property
    def _has_pads(self):
        return "Pad" in self.op and "ToSize" not in self.op

    @property
    def _inner(self):
        return int(self.layout != "nchw")

    @property
    def _size(self):
        return list(self.shape[-self.settings["spatial_rank"] :])

    def _stored(self, size):
        shape = [*self.shape[: -len(size)], *size]
        if self._inner:
            shape.append(shape.pop(min(LAYOUTS[self.layout], len(shape) - len(size) - 1)))
        return shape

    def _forward_size(self):
        if "kernel_shape" in self.settings:
            return reference.pooled_size(self.settings, self._size)
        if self._has_pads:
            axes = zip(self._size, reference.pads_of(self.settings), strict=True)
            return [n + sum(pads) for n, pads in axes]
        return reference.given_size(self.settings, self._size)

    def _with_size(self):
        attributes = {**self.settings, **({"inner_axes": 1} if self._inner else {})}
        if not self._is_backward or self._has_pads:
            return attributes
        dropped = ["scales", "scale_divisors"]
        attributes["output_size"] = self._size
        if "Unpool" in self.op:
            dropped.append("ceil_mode")
            axes = zip(reference.windows_of(self.settings), self._forward_size(), strict=True)
            if self.op == "IndexedUnpoolGrad":
                dropped += [*_WINDOW, "output_size"]
            elif not self.window_attributes:
                dropped += _WINDOW
            elif not self.size_input and [w.unpooled_size(n) for w, n in axes] == self._size:
                dropped.append("output_size")
        return {name: value for name, value in attributes.items() if name not in dropped}

    def _indices(self, rng):
        if self.indices == "pooled":
            pool = "AdaptiveMaxPool" if "Adaptive" in self.op else "IndexedMaxPool"
            pool = "CompactMaxPool" if "Compact" in self.op else pool
            attributes = {**self.settings, "inner_axes": self._inner, "return_indices": 1}
            x = _values(rng, self._stored(self._size), np.float32, self.fill)
            return reference.run(pool, attributes, [x])[1]
        shape, plane = self._stored(self._forward_size()), math.prod(self._size)
        if self.indices == "repeated":
            return rng.integers(0, plane, shape) // 5 * 5
        return np.resize(rng.permutation(plane), shape)


def _assert_within_rounding(actual, expected):
    """One step of the type, and a few steps of the type that terms near 1 are summed in."""
    step = float(ml_dtypes.finfo(expected.dtype).eps)
    wide = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(*wide, rtol=step, atol=16 * min(step, 2.0**-23))


def assert_same(op, actual, expected, payloads=True):
    """Equal bits. Only a NaN that `op` computes, rather than copies, may have any payload."""
    computes = op.startswith(("Bias", "Fused")) or (
        op.endswith("Grad") and op != "IndexedUnpoolGrad"
    )
    assert [(a.dtype, a.shape) for a in actual] == [(e.dtype, e.shape) for e in expected]
    for number, (a, e) in enumerate(zip(actual, expected, strict=True)):
        if op.startswith("AdaptiveAvgPool"):
            _assert_within_rounding(a, e)
            continue
        differs = a.view(f"u{a.itemsize}") != e.view(f"u{e.itemsize}")
        if computes or not payloads:
            differs &= (a == a) | (e == e)
        assert not differs.any(), (
            f"output {number} differs at {differs.sum()} of {e.size} places, first at "
            f"{np.argwhere(differs)[:4].tolist()}: {a[differs][:4]}, expected {e[differs][:4]}"
        )
