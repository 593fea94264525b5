"""Which operator does each PyTorch call.

A mapping takes the call's own arguments, which hold traced tensors or ONNX values. It gives a
`Call`, or None for a call of another kind, or raises `Declined`.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from unpool.native import sampling
from unpool.pytorch import sizes
from unpool.pytorch.calls import Call, Declined, Refused, gradient

Mapper = Callable[..., Call | None]


class Mapping(NamedTuple):
    family: str
    target: Any  # a function, or an ATen operator
    mapper: Mapper


MAPPINGS: list[Mapping] = []
_NAMESPACES = SimpleNamespace(F=functional, aten=torch.ops.aten, torch=torch)


def _maps(family: str, *names: str, ranks: Sequence[int] = (1, 2, 3), **bound: Any) -> Any:
    """In a name, `*` stands for 1d, 2d or 3d, and binds `rank`."""

    def register(mapper: Mapper) -> Mapper:
        for name in names:
            for rank in [{"rank": r} for r in ranks] if "*" in name else [{}]:
                target = attrgetter(name.replace("*", f"{rank.get('rank')}d"))(_NAMESPACES)
                MAPPINGS.append(Mapping(family, target, partial(mapper, **rank, **bound)))
        return mapper

    return register


def _per_axis(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def _constant(name: str, values: Sequence[Any]) -> list[Any]:
    if any(isinstance(value, torch.SymInt | torch.SymFloat) for value in values):
        raise Refused(f"{name} depends on a dynamic size, and ONNX can hold only a constant there")
    return list(values)


def _window(rank: int, kernel_size: Any, stride: Any, padding: Any) -> dict[str, Any]:
    kernel = _constant("a pooling window", _per_axis(kernel_size, rank))
    strides = [] if stride is None else _per_axis(stride, rank)
    return {
        "spatial_rank": rank,
        "kernel_shape": kernel,
        "strides": _constant("a pooling stride", strides or kernel),
        "pads": _constant("a pooling pad", _per_axis(padding, rank)) * 2,
    }


def _gradient(forward: Call, dy: Any, indices: Any = None) -> Call:
    size = sizes.spatial(forward.inputs[0], forward.rank)
    return gradient(forward.op, forward.attributes, dy, indices, size)


@_maps("max_pool", "F.max_pool*", "torch.max_pool*", "aten.max_pool*.default", indexed=False)
@_maps("max_pool", "F.max_pool*_with_indices", "aten.max_pool*_with_indices.default")
def _max_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    rank: int,
    indexed: bool = True,
) -> Call:
    kernel, dilations = _per_axis(kernel_size, rank), _per_axis(dilation, rank)
    if any(isinstance(k, torch.SymInt) for k in kernel):
        whole = all(map(sizes.equal, kernel, input.shape[-rank:]))
        if whole and set(_per_axis(padding, rank)) == {0} and set(dilations) == {1}:
            return _adaptive_max_pool(input, 1, rank=rank, indexed=indexed)
    options = {"dilations": dilations, "ceil_mode": ceil_mode, "return_indices": indexed}
    return Call("IndexedMaxPool", [input], _window(rank, kernel, stride, padding) | options)


@_maps("max_pool", "aten.max_pool*_with_indices_backward.default", ranks=(2, 3))
def _max_pool_backward(dy: Any, *arguments: Any, rank: int) -> Call:
    return _gradient(_max_pool(*arguments[:-1], rank=rank), dy, indices=arguments[-1])


@_maps("max_unpool", "F.max_unpool*")
def _max_unpool(
    input: Any,
    indices: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
    *,
    rank: int,
) -> Call:
    window = _window(rank, kernel_size, stride, padding)
    if output_size is None:
        axes = sizes.spatial(input, rank), window["kernel_shape"], window["strides"], window["pads"]
        output_size = [(n - 1) * s + k - 2 * p for n, k, s, p in zip(*axes, strict=False)]
    size = output_size[2:] if len(output_size) == rank + 2 else output_size
    return Call("IndexedUnpool", [input, indices], window).sized(size)


@_maps("max_unpool", "aten.max_unpool*.default", ranks=(2, 3))
def _aten_max_unpool(x: Any, indices: Any, output_size: Any, *unused: Any, rank: int) -> Call:
    return Call("IndexedUnpool", [x, indices], {"spatial_rank": rank}).sized(output_size)


@_maps("adaptive_max_pool", "F.adaptive_max_pool*", indexed=False)
@_maps("adaptive_max_pool", "F.adaptive_max_pool*_with_indices", "aten.adaptive_max_pool*.default")
def _adaptive_max_pool(
    input: Any, output_size: Any, return_indices: bool = False, *, rank: int, indexed: bool = True
) -> Call:
    call = Call("AdaptiveMaxPool", [input], {"spatial_rank": rank, "return_indices": indexed})
    return call.sized(_per_axis(output_size, rank))


@_maps("adaptive_max_pool", "aten.adaptive_max_pool*_backward.default", ranks=(2, 3))
def _adaptive_max_pool_backward(dy: Any, x: Any, indices: Any, *, rank: int) -> Call:
    return _gradient(_adaptive_max_pool(x, None, rank=rank), dy, indices)


@_maps("nearest_upsample", "F.interpolate")
def _interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Call | None:
    valid = align_corners is None and not antialias and (size is None) != (scale_factor is None)
    if mode not in ("nearest", "nearest-exact") or not valid:  # PyTorch says what is wrong
        return None
    rank, exact = len(input.shape) - 2, mode == "nearest-exact"
    recompute = bool(recompute_scale_factor)
    return _nearest(input, size, scale_factor, rank=rank, exact=exact, recompute=recompute)


@_maps("nearest_upsample", "aten.upsample_nearest*.vec", exact=False)
@_maps("nearest_upsample", "aten._upsample_nearest_exact*.vec", exact=True)
def _nearest(
    x: Any, size: Any, scale_factor: Any, *, rank: int, exact: bool, recompute: bool = False
) -> Call:
    attributes: dict[str, Any] = {"spatial_rank": rank, "exact": exact}
    if size is not None:
        return Call("NearestUpsample", [x], attributes).sized(_per_axis(size, rank))
    factors = [float(f) for f in _constant("a scale factor", _per_axis(scale_factor, rank))]
    if len(factors) != rank or min(factors, default=0) <= 0:
        raise Declined(f"{factors} are not {rank} positive scale factors")
    attributes |= sampling.scale_attributes(factors, recompute)
    axes = list(zip(sizes.spatial(x, rank), factors, strict=True))
    found = (
        Fraction(sizes.scaled(n, f), n or 1) if isinstance(n, int) else sampling.exact_fraction(f)
        for n, f in axes
    )
    fractions = [fraction for fraction in found if fraction]
    if len(fractions) < rank or all(isinstance(n, int) for n, _ in axes):
        return Call("NearestUpsample", [x], attributes).sized([sizes.scaled(*a) for a in axes])
    attributes["scales"] = [fraction.numerator for fraction in fractions]
    attributes["scale_divisors"] = [fraction.denominator for fraction in fractions]
    return Call("NearestUpsample", [x], attributes)


@_maps("nearest_upsample", "aten.upsample_nearest*.default", exact=False)
@_maps("nearest_upsample", "aten._upsample_nearest_exact*.default", exact=True)
def _sized_nearest(x: Any, size: Any, *factors: float | None, rank: int, exact: bool) -> Call:
    ratios = [1 / f if f and f > 0 else 0 for f in factors] + [0] * (rank - len(factors))
    attributes = {"spatial_rank": rank, "exact": exact, "ratios": ratios}
    return Call("NearestUpsample", [x], attributes).sized(size)


@_maps("nearest_upsample", "aten.upsample_nearest*_backward.default", exact=False)
@_maps("nearest_upsample", "aten._upsample_nearest_exact*_backward.default", exact=True)
def _nearest_backward(dy: Any, size: Any, input_shape: Any, *factors: Any, **bound: Any) -> Call:
    forward = _sized_nearest(dy, size, *factors, **bound)
    return gradient(forward.op, forward.attributes, dy, None, input_shape[2:])


@_maps("reflection_pad", "F.pad", "aten.pad.default")
def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Call | None:
    return _reflection_pad(input, pad, rank=len(pad) // 2) if mode == "reflect" else None


@_maps("reflection_pad", "aten.reflection_pad*.default")
def _reflection_pad(x: Any, pad: Any, *, rank: int) -> Call:
    if not all(isinstance(p, int) for p in pad):
        raise Declined("its pads are computed at run time")
    pads = [*pad[-2::-2], *pad[::-2]]  # PyTorch lists the last axis first
    return Call("ReflectionPad", [x], {"spatial_rank": rank, "pads": pads})


@_maps("reflection_pad", "aten.reflection_pad*_backward.default")
def _reflection_pad_backward(dy: Any, x: Any, pad: Any, *, rank: int) -> Call:
    return _gradient(_reflection_pad(x, pad, rank=rank), dy)
