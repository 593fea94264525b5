"""unpool's operators as functions of NumPy, PyTorch, CuPy or PyCUDA arrays.

A result belongs to the library and the device of its input. On PyTorch tensors every function is
differentiable, and works under torch.compile and `unpool.export`.

These conventions hold for all functions:

- Arguments follow `torch.nn.functional`, and one function serves 1D, 2D and 3D.
- A size argument is one number for all spatial axes, or a sequence with a number for each. The
  length of such a sequence is the number of spatial axes. If there is none, the input is taken to
  have a batch axis and a channel axis.
- `layout` is the order of the axes: "channels_first" ([..., spatial]), "channels_last"
  ([..., spatial, C]) or "batch_last" ([C, spatial, N]).
- Indices are int64, and count the positions within one plane: one channel of one sample.
- `wait` is described under `run`.
- A bad argument, or an index that is out of range, raises `UnpoolError`.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from unpool import native
from unpool.errors import UnpoolError
from unpool.native import arrays, direct, pad_modes, sampling
from unpool.native.direct import Array

__all__ = [
    "adaptive_avg_pool",
    "adaptive_avg_pool_grad",
    "adaptive_max_pool",
    "adaptive_max_pool_grad",
    "max_pool",
    "max_pool_grad",
    "max_unpool",
    "max_unpool_grad",
    "nearest_upsample",
    "nearest_upsample_grad",
    "pad",
    "pad_grad",
    "reflection_pad",
    "reflection_pad_grad",
    "run",
]

Sizes = int | Sequence[int]
Factors = float | Sequence[float]
_Description = tuple[str, dict[str, Any]]  # an operator and its attributes

_INNER_AXES = {"channels_first": 0, "channels_last": 1, "batch_last": 1}
_EXACT = {"nearest": 0, "nearest-exact": 1}


def run(
    op: str, attributes: native.Attributes, *inputs: Array, wait: bool = True
) -> tuple[Array, ...]:
    """Run any operator, with its attributes and inputs as a node of a graph would have them.

    On a GPU the work goes on the array library's current stream.

    Args:
        op: The operator's name, such as "IndexedMaxPool".
        attributes: Its attributes, as numbers and sequences of numbers.
        *inputs: Its inputs in order, with None for an optional one that is left out.
        wait: Whether an operator that reads indices waits for the GPU, so that it can raise for a
            bad index. With False it returns at once, and a bad index makes the whole result NaN, or
            zero for an integer type. A compiled call never waits.

    Returns:
        The operator's outputs.

    Raises:
        UnpoolError: If the operator refuses the attributes or inputs, or an index is out of range.
    """
    if inputs and hasattr(inputs[0], "requires_grad"):
        import unpool.pytorch.library

        return unpool.pytorch.library.run_operator(op, attributes, inputs, wait)
    return direct.run(op, attributes, *inputs, wait=wait)


def max_pool(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "channels_first",
) -> Array | tuple[Array, Array]:
    """Take the maximum of each sliding window.

    Args:
        x: The input.
        kernel_size: The number of elements in a window, along each axis.
        stride: The step between windows. The default is `kernel_size`.
        padding: How far the windows reach past each end of an axis.
        dilation: The step between the elements of a window.
        ceil_mode: Whether to round the number of windows up.
        return_indices: Whether to return where each maximum was found too.
        layout: The order of the axes.

    Returns:
        The maxima or, with `return_indices`, the maxima and their indices.
    """
    return _call(
        _max_pool, x, layout, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )


def max_pool_grad(
    dy: Array,
    indices: Array,
    input_size: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    layout: str = "channels_first",
    wait: bool = True,
) -> Array:
    """Return the gradient of the input of `max_pool`, whose other arguments this repeats.

    Args:
        dy: The gradient of the pool's output.
        indices: The indices that the pool returned.
        input_size: The spatial size of the pool's input.
    """
    attributes = _window(
        dy, layout, kernel_size, stride, padding, dilations=dilation, output_size=input_size
    )
    attributes["ceil_mode"] = ceil_mode
    return run("IndexedMaxPoolGrad", attributes, dy, indices, wait=wait)[0]


def max_unpool(
    x: Array,
    indices: Array,
    kernel_size: Sizes | None = None,
    stride: Sizes | None = None,
    padding: Sizes | None = None,
    output_size: Sequence[int] | None = None,
    *,
    layout: str = "channels_first",
    wait: bool = True,
) -> Array:
    """Put each element at its index in an array of zeros. Of repeated indices, the last wins.

    Args:
        x: The values.
        indices: Their indices, in the shape of `x`.
        kernel_size: The window of the pool that made the indices. It gives the default size, and
            makes the GPU kernel faster.
        stride: That pool's stride.
        padding: That pool's padding.
        output_size: The spatial size of the result, or its whole shape.
        layout: The order of the axes.
        wait: See `run`.

    Returns:
        The unpooled array.
    """
    window = kernel_size, stride, padding
    return _call(_max_unpool, x, layout, *window, output_size, indices=(indices,), wait=wait)


def max_unpool_grad(
    dy: Array,
    indices: Array,
    *,
    spatial_rank: int | None = None,
    layout: str = "channels_first",
    wait: bool = True,
) -> Array:
    """Return the exact gradient of the values of `max_unpool`.

    A value that a later repeat of its index overwrote gets zero. Autograd gives it the gradient.

    Args:
        dy: The gradient of the unpooled array.
        indices: The indices that the unpool took.
        spatial_rank: The number of spatial axes. The default is all but two.
    """
    attributes = _attributes(dy, layout)
    if spatial_rank is not None:
        attributes["spatial_rank"] = spatial_rank
    return run("IndexedUnpoolGrad", attributes, dy, indices, wait=wait)[0]


def adaptive_max_pool(
    x: Array,
    output_size: int | Sequence[int | None],
    return_indices: bool = False,
    *,
    layout: str = "channels_first",
) -> Array | tuple[Array, Array]:
    """Take the maxima of windows that are spread evenly over the input.

    Args:
        x: The input.
        output_size: The number of windows along each axis. None keeps an axis as it is.
        return_indices: Whether to return where each maximum was found too.
        layout: The order of the axes.

    Returns:
        The maxima or, with `return_indices`, the maxima and their indices.
    """
    return _call(_adaptive_max_pool, x, layout, output_size, return_indices)


def adaptive_max_pool_grad(
    dy: Array,
    indices: Array,
    input_size: Sequence[int],
    *,
    layout: str = "channels_first",
    wait: bool = True,
) -> Array:
    """Return the gradient of the input of `adaptive_max_pool`.

    Args:
        dy: The gradient of the pool's output.
        indices: The indices that the pool returned.
        input_size: The spatial size of the pool's input.
    """
    attributes = _attributes(dy, layout, output_size=input_size)
    return run("AdaptiveMaxPoolGrad", attributes, dy, indices, wait=wait)[0]


def adaptive_avg_pool(
    x: Array, output_size: int | Sequence[int | None], *, layout: str = "channels_first"
) -> Array:
    """Average windows that are spread evenly over the input, as `interpolate` does with "area".

    Args:
        x: The input, of a floating-point type.
        output_size: The number of windows along each axis. None keeps an axis as it is.
        layout: The order of the axes.

    Returns:
        The averages.
    """
    return _call(_adaptive_avg_pool, x, layout, output_size)


def adaptive_avg_pool_grad(
    dy: Array, input_size: Sequence[int], *, layout: str = "channels_first"
) -> Array:
    """Return the gradient of the input of `adaptive_avg_pool`.

    Args:
        dy: The gradient of the pool's output.
        input_size: The spatial size of the pool's input.
    """
    return run("AdaptiveAvgPoolGrad", _attributes(dy, layout, output_size=input_size), dy)[0]


def nearest_upsample(
    x: Array,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    *,
    layout: str = "channels_first",
) -> Array:
    """Resize by copying the nearest element, as `torch.nn.functional.interpolate` does.

    Args:
        x: The input.
        size: The spatial size of the result. Give either this or `scale_factor`.
        scale_factor: What to multiply the input's sizes by. The products are rounded down.
        mode: "nearest" or "nearest-exact".
        layout: The order of the axes.

    Returns:
        The resized array.
    """
    if (size is None) == (scale_factor is None):
        raise UnpoolError("NearestUpsample: give either size or scale_factor")
    return _call(_nearest_upsample, x, layout, size, scale_factor, mode)


def nearest_upsample_grad(
    dy: Array,
    input_size: Sequence[int],
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    *,
    layout: str = "channels_first",
) -> Array:
    """Return the gradient of the input of `nearest_upsample`.

    Args:
        dy: The gradient of the resized array.
        input_size: The spatial size before resizing.
        scale_factor: The forward call's, if it had one.
        mode: The forward call's.
    """
    return run("NearestUpsampleGrad", _sampling(dy, layout, input_size, scale_factor, mode), dy)[0]


def pad(
    x: Array, pad: Sequence[int], mode: str = "reflect", *, layout: str = "channels_first"
) -> Array:
    """Pad each axis with copies of its own elements.

    Args:
        x: The input.
        pad: The padding before and after the last spatial axis, then the same for the axis before
            it, and so on. With "reflect" and "replicate", a negative number crops.
        mode: What two elements before `a b c` are: `c b` for "reflect", `a a` for "replicate",
            `b c` for "circular", and `b a` for "symmetric".
        layout: The order of the axes.

    Returns:
        The padded array.
    """
    return _call(_pad, x, layout, pad, mode)


def pad_grad(
    dy: Array, pad: Sequence[int], mode: str = "reflect", *, layout: str = "channels_first"
) -> Array:
    """Return the gradient of the input of `pad`, given that of its result and its arguments."""
    return _call(_pad, dy, layout, pad, mode, "Grad")


def reflection_pad(x: Array, pad: Sequence[int], *, layout: str = "channels_first") -> Array:
    """Return `pad` with the mode "reflect"."""
    return _call(_pad, x, layout, pad, "reflect")


def reflection_pad_grad(dy: Array, pad: Sequence[int], *, layout: str = "channels_first") -> Array:
    """Return `pad_grad` with the mode "reflect"."""
    return _call(_pad, dy, layout, pad, "reflect", "Grad")


def _call(
    describe: Callable[..., _Description],
    x: Array,
    *arguments: Any,
    indices: tuple[Array, ...] = (),
    wait: bool = False,
) -> Any:
    """Run the operator that `describe(x, *arguments)` gives, on `x` and any indices."""
    # That module is loaded with the first PyTorch tensor. It skips `describe` for a repeated call.
    remembered = getattr(sys.modules.get("unpool.pytorch.eager"), "remembered", None)
    if remembered and not wait and (launcher := remembered(describe, x, indices, arguments)):
        return launcher(x, *indices)
    results = run(*describe(x, *arguments), x, *indices, wait=wait)
    return results if len(results) > 1 else results[0]


def _max_pool(
    x: Array,
    layout: str,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    return_indices: bool,
) -> _Description:
    attributes = _window(x, layout, kernel, stride, padding, dilations=dilation)
    return "IndexedMaxPool", attributes | {"ceil_mode": ceil_mode, "return_indices": return_indices}


def _max_unpool(
    x: Array, layout: str, kernel_size: Any, stride: Any, padding: Any, output_size: Any
) -> _Description:
    if output_size is not None and len(output_size) == len(getattr(x, "shape", ())):
        shaped = _attributes(x, layout, kernel_shape=kernel_size, strides=stride, pads=padding)
        stop = len(output_size) - shaped["inner_axes"]
        output_size = output_size[stop - shaped["spatial_rank"] : stop]
    return "IndexedUnpool", _window(
        x, layout, kernel_size, stride, padding, output_size=output_size
    )


def _adaptive_max_pool(x: Array, layout: str, size: Any, return_indices: bool) -> _Description:
    return "AdaptiveMaxPool", _adaptive(x, layout, size) | {"return_indices": return_indices}


def _adaptive_avg_pool(x: Array, layout: str, size: Any) -> _Description:
    return "AdaptiveAvgPool", _adaptive(x, layout, size)


def _nearest_upsample(x: Array, *arguments: Any) -> _Description:
    return "NearestUpsample", _sampling(x, *arguments)


def _pad(_: Array, layout: str, pads: Sequence[int], mode: str, suffix: str = "") -> _Description:
    op, attributes = pad_modes.operator_for(pads, mode)
    return op + suffix, attributes | {"inner_axes": _choice("layout", layout, _INNER_AXES)}


def _choice(name: str, value: str, choices: dict[str, int]) -> int:
    if value not in choices:
        raise UnpoolError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return choices[value]


def _attributes(x: Array, layout: str, **per_axis: Any) -> dict[str, Any]:
    """Return the layout's attributes, and each argument that is given with a value per axis."""
    if not hasattr(x, "shape"):
        arrays.library_of(x)  # which says what is expected
    rank = len(x.shape) - 2
    for value in per_axis.values():
        if hasattr(value, "__len__"):
            rank = len(value)
            break
    result: dict[str, Any] = {
        "spatial_rank": rank,
        "inner_axes": _choice("layout", layout, _INNER_AXES),
    }
    for name, value in per_axis.items():
        if value is not None:
            result[name] = tuple(value) if hasattr(value, "__len__") else (value,) * rank
    return result


def _window(
    x: Array,
    layout: str,
    kernel: Sizes | None,
    stride: Sizes | None,
    padding: Sizes | None,
    **more: Sizes | None,
) -> dict[str, Any]:
    result = _attributes(x, layout, kernel_shape=kernel, strides=stride, pads=padding, **more)
    if padding is not None:
        result["pads"] *= 2
    return result


def _adaptive(x: Array, layout: str, size: int | Sequence[int | None]) -> dict[str, Any]:
    result = _attributes(x, layout, output_size=size)
    result["output_size"] = tuple([-1 if n is None else n for n in result.get("output_size", ())])
    return result


def _sampling(
    x: Array, layout: str, size: Sizes | None, factor: Factors | None, mode: str
) -> dict[str, Any]:
    result = _attributes(x, layout, output_size=size, factors=factor)
    result["exact"] = _choice("mode", mode, _EXACT)
    factors = result.pop("factors", None)
    if factors is None:
        return result
    if not all(0 < f < math.inf for f in factors):
        raise UnpoolError(f"scale_factor must be positive and finite, not {factor}")
    if size is None:
        spatial = x.shape[: len(x.shape) - result["inner_axes"]][-len(factors) :]
        result["output_size"] = tuple(map(sampling.output_size, spatial, factors))
    return result | sampling.scale_attributes(factors)
