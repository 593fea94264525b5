"""Each kernel, called directly on NumPy, PyTorch, CuPy or PyCUDA arrays.

Arguments follow `torch.nn.functional`. `layout` is "channels_first" ([..., spatial]),
"channels_last" ([..., spatial, C]) or "batch_last" ([C, spatial, N]). A sequence among the size
arguments gives the number of spatial axes; where all are numbers, it is the rank less two.
"""

import math
from collections.abc import Sequence
from typing import Any

from unpool.errors import UnpoolError
from unpool.native import arrays, sampling
from unpool.native.direct import run

__all__ = [
    "adaptive_max_pool",
    "adaptive_max_pool_grad",
    "max_pool",
    "max_pool_grad",
    "max_unpool",
    "max_unpool_grad",
    "nearest_upsample",
    "nearest_upsample_grad",
    "reflection_pad",
    "reflection_pad_grad",
    "run",
]

Array = Any
Sizes = int | Sequence[int]
Factors = float | Sequence[float]

_INNER_AXES = {"channels_first": 0, "channels_last": 1, "batch_last": 1}
_EXACT = {"nearest": 0, "nearest-exact": 1}


def _choice(name: str, value: str, choices: dict[str, int]) -> int:
    if value not in choices:
        raise UnpoolError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return choices[value]


def _attributes(x: Array, layout: str, **per_axis: Any) -> dict[str, Any]:
    """The layout's attributes, and each argument that is not None, with a value per axis."""
    arrays.library_of(x)
    rank = next((len(v) for v in per_axis.values() if hasattr(v, "__len__")), len(x.shape) - 2)
    result = {"spatial_rank": rank, "inner_axes": _choice("layout", layout, _INNER_AXES)}
    return result | {
        name: tuple(value) if hasattr(value, "__len__") else (value,) * rank
        for name, value in per_axis.items()
        if value is not None
    }


def _window(
    x: Array,
    layout: str,
    kernel: Sizes | None,
    stride: Sizes | None,
    pad: Sizes | None,
    **more: Any,
) -> dict[str, Any]:
    result = _attributes(x, layout, kernel_shape=kernel, strides=stride, pads=pad, **more)
    if "pads" in result:
        result["pads"] *= 2
    return result


def _pads(pad: Sequence[int], layout: str) -> dict[str, Any]:
    if len(pad) not in (2, 4, 6):
        raise UnpoolError(f"pad needs 2, 4 or 6 values, not {len(pad)}")
    return {
        "spatial_rank": len(pad) // 2,
        "inner_axes": _choice("layout", layout, _INNER_AXES),
        "pads": (*pad[-2::-2], *pad[::-2]),
    }


def _sampling(
    x: Array, layout: str, size: Any, factor: Factors | None, mode: str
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
) -> Any:
    attributes = _window(x, layout, kernel_size, stride, padding, dilations=dilation)
    attributes.update(ceil_mode=ceil_mode, return_indices=return_indices)
    results = run("IndexedMaxPool", attributes, x)
    return results if return_indices else results[0]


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
    """`input_size` is the spatial size of the pool's input. For `wait`, see `run`."""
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
    """`output_size` is the spatial size, or the whole shape. For `wait`, see `run`."""
    if output_size is not None and len(output_size) == len(getattr(x, "shape", ())):
        shaped = _attributes(x, layout, kernel_shape=kernel_size, strides=stride, pads=padding)
        stop = len(output_size) - shaped["inner_axes"]
        output_size = output_size[stop - shaped["spatial_rank"] : stop]
    attributes = _window(x, layout, kernel_size, stride, padding, output_size=output_size)
    return run("IndexedUnpool", attributes, x, indices, wait=wait)[0]


def max_unpool_grad(
    dy: Array,
    indices: Array,
    *,
    spatial_rank: int | None = None,
    layout: str = "channels_first",
    wait: bool = True,
) -> Array:
    """An element that a later duplicate index overwrote gets zero. For `wait`, see `run`."""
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
) -> Any:
    attributes = _attributes(x, layout, output_size=output_size)
    sizes = tuple(-1 if n is None else n for n in attributes.get("output_size", ()))
    attributes.update(output_size=sizes, return_indices=return_indices)
    results = run("AdaptiveMaxPool", attributes, x)
    return results if return_indices else results[0]


def adaptive_max_pool_grad(
    dy: Array,
    indices: Array,
    input_size: Sequence[int],
    *,
    layout: str = "channels_first",
    wait: bool = True,
) -> Array:
    """`input_size` is the spatial size of the pool's input. For `wait`, see `run`."""
    attributes = _attributes(dy, layout, output_size=input_size)
    return run("AdaptiveMaxPoolGrad", attributes, dy, indices, wait=wait)[0]


def nearest_upsample(
    x: Array,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    *,
    layout: str = "channels_first",
) -> Array:
    if (size is None) == (scale_factor is None):
        raise UnpoolError("NearestUpsample: give either size or scale_factor")
    return run("NearestUpsample", _sampling(x, layout, size, scale_factor, mode), x)[0]


def nearest_upsample_grad(
    dy: Array,
    input_size: Sequence[int],
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    *,
    layout: str = "channels_first",
) -> Array:
    """`input_size` is the spatial size before upsampling. Give the forward's `scale_factor`."""
    return run("NearestUpsampleGrad", _sampling(dy, layout, input_size, scale_factor, mode), dy)[0]


def reflection_pad(x: Array, pad: Sequence[int], *, layout: str = "channels_first") -> Array:
    """`pad` is in PyTorch's order: before and after the last spatial axis, then the one ahead."""
    return run("ReflectionPad", _pads(pad, layout), x)[0]


def reflection_pad_grad(dy: Array, pad: Sequence[int], *, layout: str = "channels_first") -> Array:
    return run("ReflectionPadGrad", _pads(pad, layout), dy)[0]
