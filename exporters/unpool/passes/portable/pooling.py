"""Max pooling in standard operators.

    before:  y, indices = IndexedMaxPool(x)
    after:   indices from slices and comparisons, axis by axis;  y = GatherElements(x, indices)

    before:  y = IndexedMaxPool(x)
    after:   y = If(x has no NaN, -inf or -0) MaxPool(x) else the form above

    before:  Conv(IndexedMaxPool(Relu(a)))
    after:   x = Relu(a);  Conv(MaxPool(x) + Where(IsNaN(AveragePool(x)), NaN, 0))

ONNX's own pool is many times quicker than the first form. But it sets no rule for a NaN, or for
which of -0 and +0 wins, and runtimes turn -inf into the lowest number.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from unpool.graph.nodes import Window
from unpool.passes.portable import winners
from unpool.passes.portable.guards import refuse_short
from unpool.passes.portable.operands import Operands, Pooled, volume
from unpool.passes.portable.tensor import FLOAT, STANDARD_TYPES, Tensor

_MOST_TAPS = 99_999  # in a window of TensorRT's own pooling layer
_Winners = Callable[[Operands, Tensor, int], Tensor]
_StandardPool = Callable[[str, Tensor], Tensor]  # takes "MaxPool" or "AveragePool"


def _exact_pool(node: Operands, find: _Winners, x: Tensor) -> list[Tensor]:
    """Going from the last axis to the first keeps PyTorch's row-major rules for ties and NaN."""
    key = x.cast(FLOAT) if x.dtype == ir.DataType.BFLOAT16 else x
    if key.dtype == ir.DataType.FLOAT16:
        # ONNX Runtime's CPU provider computes float16 in float32. Only for operators that stay in
        # float16, as these two do, does it round the input to what the kernels would see.
        key = node.flat(key, node.sizes).reshape(key.shape())
    indices = found = find(node, key, -1)
    for axis in reversed(node.axes[:-1]):
        key = key.pick(axis + 1, found)
        found = find(node, key, axis)
        indices = found * volume(node.sizes[axis + 1 :]) + indices.pick(axis, found)
    flat = node.flat(indices, node.output_sizes)
    # `unpool.parity` knows a pool of a portable file by this gather, and may replace `flat`.
    outputs = [node.flat(x, node.sizes).pick(-1, flat)]
    outputs += [flat] * node.view.attributes.get("return_indices", 0)
    if find is winners.adaptive:  # TensorRT could not tell its static sizes from the indices
        return [*map(node.shaped, outputs)]
    node.pooled = Pooled(flat, node.view.windows, node.sizes, node.output_sizes)
    return [output.reshape(indices.shape()) for output in outputs]


def _is_ordinary(node: Operands) -> Tensor:
    """Return whether the input has no NaN and no -inf, nor a -0 if that could be seen.

    Any of them makes the sum NaN or -inf. A sum that overflows merely picks the slower form.
    """
    x = node.x.cast(FLOAT)
    total = x.apply("ReduceSum")
    if not node.is_only_summed:
        total += x.apply("Reciprocal").apply("ReduceSum")
    return (total.reshape([]) if node.has_elements else total.or_zero()) > -math.inf


def _pool(
    node: Operands, find: _Winners, standard: _StandardPool | None, least_sizes: Sequence[int] = ()
) -> list[Tensor]:
    fitting = partial(refuse_short, node, least_sizes, "the window does not fit the input")
    plain = node.is_image and not node.view.attributes.get("return_indices")
    if standard is None or not plain or node.x.dtype not in STANDARD_TYPES:
        return _exact_pool(node, find, fitting(node.x))
    if not node.dtype.is_floating_point():
        return [standard("MaxPool", fitting(node.x))]
    if node.has_floor and node.is_only_summed:
        # Only NaN is left to care for. Guarding `x` would take it out of a runtime's own layout.
        has_nan = fitting(standard("AveragePool", node.x)).is_nan()
        nan = node.emit.tensor(math.nan, node.x.dtype)
        return [standard("MaxPool", node.x) + has_nan.where(nan, 0.0)]
    x = fitting(node.x)
    if node.is_ordinary is None:
        node.is_ordinary = _is_ordinary(node)
    quick = partial(standard, "MaxPool", x)
    return [node.emit.choose(node.is_ordinary, quick, lambda: _exact_pool(node, find, x)[0])]


def _standard_pool(windows: list[Window], ceil_mode: int = 0) -> _StandardPool | None:
    kernels, strides, _, begins, ends = map(list, zip(*windows, strict=True))
    is_standard = all(winners.is_standard(window, ceil_mode) for window in windows)
    if not is_standard or math.prod(kernels) > _MOST_TAPS:
        return None
    attributes = {"kernel_shape": kernels, "strides": strides, "pads": begins + ends}
    return lambda op_type, x: x.apply(op_type, ceil_mode=ceil_mode, **attributes)


def max_pool(node: Operands) -> list[Tensor]:
    windows, attributes = node.view.windows, node.view.attributes
    ceil_mode = attributes.get("ceil_mode", 0)
    standard = _standard_pool(windows, ceil_mode)
    whole = [w.extent - w.pad_begin - w.pad_end for w in windows]  # the size for a whole window
    least = [n - ceil_mode * (w.stride - 1) for n, w in zip(whole, windows, strict=True)]
    if attributes.get("partial_window"):
        # ONNX Runtime's own pool takes an axis that is short by less than a stride.
        for size, n, window in zip(node.sizes, whole, windows, strict=True):
            if n > (size if isinstance(size, int) else window.stride):
                standard = None
        least = []
    return _pool(node, winners.sliding, standard, least)


def adaptive_max_pool(node: Operands) -> list[Tensor]:
    if all(isinstance(count, int) and count == 1 for count in node.output_sizes):
        return _pool(node, winners.adaptive, lambda op_type, x: x.apply(f"Global{op_type}"))
    windows = [Window(length, length, 1, 0, 0) for length in node.equal_windows()]
    return _pool(node, winners.adaptive, _standard_pool(windows) if windows else None)
