"""What each operator must give, from PyTorch and NumPy alone.

PyTorch decides wherever it has one answer. The rest is spelled out: the float32 nearest formula,
the last duplicate index winning, and sums in float32 or wider, in row-major order, rounded once.
Only an average has no fixed order, and is compared to within rounding.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

_PAD_MODES = ("reflect", "replicate", "circular", "symmetric")


class Window(NamedTuple):
    """Sliding windows along one axis."""

    kernel: int
    stride: int
    before: int
    after: int
    dilation: int

    @property
    def reach(self):
        return (self.kernel - 1) * self.dilation + 1

    def count(self, size, ceil_mode):
        steps = (size + self.before + self.after - self.reach) / self.stride
        count = (math.ceil if ceil_mode else math.floor)(steps) + 1
        return min(count, math.ceil((size + self.before) / self.stride)) if ceil_mode else count

    def unpooled_size(self, count):
        return (count - 1) * self.stride + self.reach - self.before - self.after


def pads_of(attributes):
    rank = attributes["spatial_rank"]
    pads = attributes.get("pads", [0] * 2 * rank)
    return list(zip(pads[:rank], pads[rank:], strict=True))


def windows_of(attributes):
    kernel = attributes["kernel_shape"]
    strides = attributes.get("strides", kernel)
    dilations = attributes.get("dilations", [1] * len(kernel))
    axes = zip(kernel, strides, pads_of(attributes), dilations, strict=True)
    return [Window(k, s, *pads, d) for k, s, pads, d in axes]


def pooled_size(attributes, size):
    axes = zip(windows_of(attributes), size, strict=True)
    counts = [window.count(n, attributes.get("ceil_mode", 0)) for window, n in axes]
    return [max(n, 1) for n in counts] if attributes.get("partial_window") else counts


def given_size(attributes, size):
    if "output_size" in attributes:
        return [n if m == -1 else m for m, n in zip(attributes["output_size"], size, strict=True)]
    divisors = attributes.get("scale_divisors", [1] * len(size))
    return [n * a // c for n, a, c in zip(size, attributes["scales"], divisors, strict=True)]


def nearest_maps(attributes, size, upsampled):
    ratios = attributes.get("ratios", [0] * len(size))
    shift = np.float32(0.5 if attributes.get("exact") else 0)
    for n, m, given in zip(size, upsampled, ratios, strict=True):
        ratio = np.float32(given) or np.float32(n) / np.float32(m)
        positions = (np.arange(m).astype(np.float32) + shift) * ratio
        yield np.minimum(np.floor(positions).astype(np.int64), n - 1)


def _pad_maps(attributes, size):
    for n, (before, after) in zip(size, pads_of(attributes), strict=True):
        line = torch.arange(n, dtype=torch.float64)[None]
        pads, mode = (max(before, 0), max(after, 0)), _PAD_MODES[attributes.get("mode", 0)]
        if mode == "symmetric" or max(pads) >= n:  # which PyTorch does not offer
            mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
            padded = torch.from_numpy(np.pad(line[0].numpy(), pads, mode))
        else:
            padded = functional.pad(line, pads, mode)[0]
        yield padded[max(-before, 0) :][: n + before + after].long().numpy()


# Below, every tensor is [plane, spatial...].


def _flat(planes):
    return planes.reshape(len(planes), math.prod(planes.shape[1:]))


def _take(planes, indices):
    return np.take_along_axis(_flat(planes), _flat(indices), 1).reshape(indices.shape)


def _comparable(planes):
    """A float64 tensor [plane, 1, spatial...] that orders as `planes` does."""
    if planes.dtype == np.int64:
        planes = np.unique(planes, return_inverse=True)[1].reshape(planes.shape)
    return torch.from_numpy(planes.astype(np.float64))[:, None]


def _max_pool_indices(x, attributes):
    windows, size = windows_of(attributes), x.shape[1:]
    kernel, stride, before, after, dilation = zip(*windows, strict=True)
    pool = getattr(functional, f"max_pool{len(size)}d_with_indices")
    keys = _comparable(x)
    fits = not attributes.get("partial_window")
    if fits and before == after and all(w.before <= w.kernel // 2 for w in windows):
        ceil_mode = bool(attributes.get("ceil_mode"))
        return pool(keys, kernel, stride, before, dilation, ceil_mode)[1][:, 0].numpy()
    # PyTorch has no such padding, so pad with a value below every key.
    keys = keys.masked_fill(keys == -math.inf, torch.finfo(keys.dtype).min)
    pads = [pad for w in reversed(windows) for pad in (w.before, w.after + max(w.stride, w.reach))]
    keys = functional.pad(keys, pads, value=-math.inf)
    kept = (slice(None), 0, *map(slice, pooled_size(attributes, size)))
    indices = pool(keys, kernel, stride, 0, dilation)[1][kept].numpy()
    padded = np.unravel_index(indices, keys.shape[2:])
    return np.ravel_multi_index([at - pad for at, pad in zip(padded, before, strict=True)], size)


def _adaptive_indices(x, size):
    if 0 in size:
        return np.empty((len(x), *size), np.int64)
    pool = getattr(functional, f"adaptive_max_pool{len(size)}d_with_indices")
    return pool(_comparable(x), size)[1][:, 0].numpy()


def _origins(windows, counts):
    axes = zip(windows, counts, strict=True)
    return np.ix_(*(np.arange(count) * w.stride - w.before for w, count in axes))


def encode(indices, attributes, size):
    windows = windows_of(attributes)
    axes = zip(
        np.unravel_index(indices, size), _origins(windows, indices.shape[1:]), windows, strict=True
    )
    taps = [(at - origin) // w.dilation for at, origin, w in axes]
    return np.ravel_multi_index(taps, attributes["kernel_shape"]).astype(np.uint8)


def _decode(codes, attributes, size):
    windows = windows_of(attributes)
    taps = np.unravel_index(codes.astype(np.int64), attributes["kernel_shape"])
    axes = zip(taps, _origins(windows, codes.shape[1:]), windows, strict=True)
    return np.ravel_multi_index([origin + tap * w.dilation for tap, origin, w in axes], size)


def _slots(indices, size):
    """Indices that count across all planes."""
    return (_flat(indices) + np.arange(len(indices))[:, None] * math.prod(size)).ravel()


def _last_at_each_slot(slots):
    return len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]


def _unpool(x, indices, size):
    slots = _slots(indices, size)
    last = _last_at_each_slot(slots)
    y = np.zeros((len(x), *size), x.dtype)
    y.reshape(-1)[slots[last]] = x.ravel()[last]
    return y


def _unpool_grad(dy, indices):
    slots = _slots(indices, dy.shape[1:])
    last = _last_at_each_slot(slots)
    dx = np.zeros(indices.shape, dy.dtype)
    dx.reshape(-1)[last] = dy.ravel()[slots[last]]
    return dx


def _sum_at(dy, indices, size):
    sums = np.zeros((len(dy), *size), np.float64 if dy.itemsize == 8 else np.float32)
    np.add.at(sums.reshape(-1), _slots(indices, size), dy.astype(sums.dtype).ravel())
    return sums.astype(dy.dtype)


def _indices_from(maps, planes, size):
    indices = np.ravel_multi_index(np.ix_(*maps), size)
    return np.broadcast_to(indices, (planes, *indices.shape))


def _pad(x, attributes):
    return _take(x, _indices_from(_pad_maps(attributes, x.shape[1:]), len(x), x.shape[1:]))


def _average(x, size, backward):
    """PyTorch's, in float64. With `backward`, `x` is the gradient of a pool of a `size` input."""
    wide = torch.from_numpy(x.astype(np.float64))[None]
    if 0 in (*x.shape, *size):
        return np.zeros((len(x), *size), x.dtype)
    pool = getattr(functional, f"adaptive_avg_pool{len(size)}d")
    if not backward:
        return pool(wide, size)[0].numpy().astype(x.dtype)
    leaf = torch.zeros(1, len(x), *size, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(pool(leaf, x.shape[1:]), leaf, wide)[0][0].numpy().astype(x.dtype)


def as_border_pad(attributes, size, padded):
    """The attributes of the BorderPad that does what a PadToSize does."""
    zeros, begins, ends = [0] * len(size), [], []
    axes = size, padded, attributes.get("align", zeros), attributes.get("margins", zeros)
    for n, m, align, margin in zip(*axes, strict=True):
        begins.append([margin, (m - n) // 2, -((n - m) // 2), m - n - margin][align])
        ends.append(m - n - begins[-1])
    return attributes | {"pads": begins + ends}


def _on_planes(op, attributes, x, indices):
    size = x.shape[1:]
    if op.startswith("AdaptiveAvgPool"):
        return _average(x, given_size(attributes, size), op.endswith("Grad")), None
    if op.startswith("PadToSize"):
        sizes = (size, given_size(attributes, size))[:: -1 if op.endswith("Grad") else 1]
        op, attributes = op.replace("PadToSize", "BorderPad"), as_border_pad(attributes, *sizes)
    if op in ("MaxPool", "AdaptiveMaxPool"):
        if op == "MaxPool":
            indices = _max_pool_indices(x, attributes)
        else:
            indices = _adaptive_indices(x, given_size(attributes, size))
        return _take(x, indices), indices
    if op in ("MaxPoolGrad", "AdaptiveMaxPoolGrad"):
        return _sum_at(x, indices, given_size(attributes, size)), None
    if op == "Unpool":
        return _unpool(x, indices, given_size(attributes, size)), None
    if op == "UnpoolGrad":
        return _unpool_grad(x, indices), None
    if op == "NearestUpsample":
        maps = nearest_maps(attributes, size, given_size(attributes, size))
        return _pad(_take(x, _indices_from(maps, len(x), size)), attributes), None
    if op in ("ReflectionPad", "BorderPad"):
        return _pad(x, attributes), None
    if op == "NearestUpsampleGrad":
        out = given_size(attributes, size)
        maps = nearest_maps(attributes, out, size)
    else:
        out = [n - sum(pads) for n, pads in zip(size, pads_of(attributes), strict=True)]
        maps = _pad_maps(attributes, out)
    return _sum_at(x, _indices_from(maps, len(x), out), out), None


def base_name(op):
    """The operator without the words that only say how its inputs and outputs are held."""
    return op.removeprefix("Bias").removeprefix("Compact").removeprefix("Indexed")


def _channel_axis(attributes):
    return -1 if attributes.get("inner_axes") else -1 - attributes["spatial_rank"]


def _add_bias(x, bias, attributes):
    bias = bias.reshape(-1, *[1] * (-1 - _channel_axis(attributes)))
    x = (x.astype(np.float32) + bias.astype(np.float32)).astype(x.dtype)
    return np.where(x < 0, x.dtype.type(0), x) if attributes.get("relu") else x


def pack_codes(codes, attributes, dtype):
    shape, axis = list(codes.shape), _channel_axis(attributes)
    shape[axis] = math.ceil(shape[axis] / np.dtype(dtype).itemsize)
    words = np.zeros(math.prod(shape), dtype)
    words.view(np.uint8)[: codes.size] = codes.ravel()
    return words.reshape(shape)


@np.errstate(all="ignore")
def run(op, attributes, inputs):
    x, *rest = inputs
    rank, inner = attributes["spatial_rank"], attributes.get("inner_axes", 0)
    name, compact = base_name(op), "Compact" in op or attributes.get("compact")
    first = x.ndim - rank - inner
    others = x.shape[:first] + x.shape[first + rank :]

    def to_planes(array):
        array = np.moveaxis(array, -1, first) if inner else array
        return array.reshape(math.prod(others), *array.shape[-rank:])

    def from_planes(planes):
        array = planes.reshape(*others, *planes.shape[1:])
        return np.ascontiguousarray(np.moveaxis(array, first, -1) if inner else array)

    if op.startswith("Bias"):
        x = _add_bias(x, rest.pop(0), attributes)
    planes = to_planes(x)
    indices = rest.pop(0) if "Unpool" in name or "MaxPoolGrad" in name else None
    if rest:
        attributes = {**attributes, "output_size": rest[0].tolist()}
    if name == "Unpool" and "output_size" not in attributes:
        axes = zip(windows_of(attributes), planes.shape[1:], strict=True)
        attributes = {**attributes, "output_size": [w.unpooled_size(n) for w, n in axes]}
    if indices is not None and compact:
        codes = to_planes(indices.ravel().view(np.uint8)[: x.size].reshape(x.shape))
        indices = _decode(codes, attributes, given_size(attributes, codes.shape[1:]))
    elif indices is not None:
        indices = to_planes(indices)

    y, indices = _on_planes(name, attributes, planes, indices)
    outputs = [from_planes(y)]
    if indices is not None and compact:
        codes = encode(indices, attributes, planes.shape[1:])
        outputs.append(
            pack_codes(from_planes(codes), attributes, np.int32 if "Compact" in op else np.int64)
        )
    elif attributes.get("return_indices"):
        outputs.append(from_planes(indices))
    return outputs
