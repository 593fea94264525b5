"""The table of PyTorch calls that our operators can do. `export` and `accelerate` share it.

A mapper takes the call's own arguments, which hold PyTorch tensors or ONNX values. It returns a
`Call`, or None if the call is of another kind, or raises `Declined`.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.nn import functional

from unpool.native import pad_modes, sampling
from unpool.pytorch import sizes
from unpool.pytorch.calls import Call, Declined, Refused, adjoint
from unpool.pytorch.sizes import Operand

Mapper = Callable[..., Call | None]
MapperT = TypeVar("MapperT", bound=Mapper)


class Mapping(NamedTuple):
    """A mapper, and the family of operators that it gives."""

    family: str
    mapper: Mapper


# By the function or ATen operator that is called.
MAPPINGS: dict[Callable[..., Any], list[Mapping]] = {}
_NAMESPACES = SimpleNamespace(F=functional, aten=torch.ops.aten, torch=torch)


def call_for(target: Callable[..., Any], args: Any, kwargs: Any) -> Call | None:
    """Return the checked call of one of our operators that does a PyTorch call, if there is one.

    Args:
        target: The function or ATen operator that is called.
        args: Its positional arguments.
        kwargs: Its keyword arguments.

    Raises:
        Declined: If the call belongs to one of our families, but the kernels do not take it.
        Refused: If no ONNX graph can hold the call.
    """
    for family, mapper in MAPPINGS.get(target, ()):
        try:
            if call := mapper(*plain(args), **{k: plain(v) for k, v in kwargs.items()}):
                call.check()
                return call
        except Declined as reason:
            reason.family = family
            raise
    return None


def plain(argument: Any) -> Any:
    """Return Python's own lists and ints in place of NumPy's, and of symbols that are constant."""
    if isinstance(argument, list | tuple):
        return [plain(item) for item in argument]
    if isinstance(argument, np.ndarray | np.generic):
        return argument.tolist()
    return sizes.settled(argument)


def targets(*names: str, ranks: Sequence[int] = (1, 2, 3)) -> dict[Any, dict[str, int]]:
    """Look up functions by name. A `*` stands for 1d, 2d and 3d, and gives the keyword `rank`."""
    return {
        attrgetter(name.replace("*", f"{rank}d"))(_NAMESPACES): {"rank": rank} if rank else {}
        for name in names
        for rank in (ranks if "*" in name else [0])
    }


def _maps(
    family: str, *names: str, ranks: Sequence[int] = (1, 2, 3), **bound: Any
) -> Callable[[MapperT], MapperT]:
    def register(mapper: MapperT) -> MapperT:
        for target, rank in targets(*names, ranks=ranks).items():
            mapping = Mapping(family, partial(mapper, **rank, **bound))
            MAPPINGS.setdefault(target, []).append(mapping)
        return mapper

    return register


def per_axis(value: Any, rank: int) -> list[Any]:
    """Return an argument that may be one value for all axes as a list with a value per axis."""
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def _constant(name: str, values: Sequence[Any]) -> list[Any]:
    if any(isinstance(value, torch.Tensor) for value in values):
        raise Declined(f"{name} is given as a tensor")
    if not sizes.are_static(values):
        raise Refused(f"{name} depends on a dynamic size, and ONNX can hold only a constant there")
    return list(values)


def _window(rank: int, kernel_size: Any, stride: Any, pad: Any) -> dict[str, Any]:
    kernel = _constant("a pooling window", per_axis(kernel_size, rank))
    strides = [] if stride is None else per_axis(stride, rank)
    return {
        "spatial_rank": rank,
        "kernel_shape": kernel,
        "strides": _constant("a pooling stride", strides or kernel),
        "pads": _constant("a pooling pad", per_axis(pad, rank)) * 2,
    }


def _factors(scale_factor: Any, rank: int) -> list[float]:
    factors = [float(f) for f in _constant("a scale factor", per_axis(scale_factor, rank))]
    if len(factors) != rank or not all(0 < factor < math.inf for factor in factors):
        raise Declined(f"{factors} are not {rank} positive scale factors")
    return factors


def _gradient(forward: Call, dy: Operand, indices: Operand = None) -> Call:
    return adjoint(forward.op, forward.attributes, dy, indices, forward.input_size())


@_maps("max_pool", "F.max_pool*", "torch.max_pool*", "aten.max_pool*.default", indexed=False)
@_maps("max_pool", "F.max_pool*_with_indices", "aten.max_pool*_with_indices.default")
def _max_pool(
    input: Operand,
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
    dilations = _constant("a pooling dilation", per_axis(dilation, rank))
    window = _window(rank, kernel_size, stride, padding)
    indexed = indexed or return_indices
    options = {"dilations": dilations, "ceil_mode": ceil_mode, "return_indices": indexed}
    return Call("IndexedMaxPool", [input], window | options)


@_maps("max_pool", "aten.max_pool*_with_indices_backward.default", ranks=(2, 3))
def _max_pool_backward(dy: Operand, *arguments: Any, rank: int) -> Call:
    return _gradient(_max_pool(*arguments[:-1], rank=rank), dy, indices=arguments[-1])


@_maps("max_unpool", "F.max_unpool*")
def _max_unpool(
    input: Operand,
    indices: Operand,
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
def _aten_max_unpool(
    x: Operand, indices: Operand, output_size: Any, *unused: Any, rank: int
) -> Call:
    return Call("IndexedUnpool", [x, indices], {"spatial_rank": rank}).sized(output_size)


@_maps("adaptive_max_pool", "F.adaptive_max_pool*", indexed=False)
@_maps("adaptive_max_pool", "F.adaptive_max_pool*_with_indices", "aten.adaptive_max_pool*.default")
def _adaptive_max_pool(
    input: Operand,
    output_size: Any,
    return_indices: bool = False,
    *,
    rank: int,
    indexed: bool = True,
) -> Call:
    indexed = indexed or return_indices
    call = Call("AdaptiveMaxPool", [input], {"spatial_rank": rank, "return_indices": indexed})
    return call.sized(per_axis(output_size, rank))


@_maps("adaptive_max_pool", "aten.adaptive_max_pool*_backward.default", ranks=(2, 3))
def _adaptive_max_pool_backward(dy: Operand, x: Operand, indices: Operand, *, rank: int) -> Call:
    return _gradient(_adaptive_max_pool(x, None, rank=rank), dy, indices)


@_maps("adaptive_avg_pool", "F.adaptive_avg_pool*", "aten.adaptive_avg_pool*.default")
@_maps("adaptive_avg_pool", "aten._adaptive_avg_pool*.default", ranks=(2, 3))
def _adaptive_avg_pool(input: Operand, output_size: Any, *, rank: int) -> Call | None:
    size = per_axis(output_size, rank)
    if all(isinstance(n, int) and n == 1 for n in size):
        return None  # a plain mean, which every runtime does well
    return Call("AdaptiveAvgPool", [input], {"spatial_rank": rank}).sized(size)


@_maps("adaptive_avg_pool", "aten._adaptive_avg_pool*_backward.default", ranks=(2, 3))
def _adaptive_avg_pool_backward(dy: Operand, x: Operand, *, rank: int) -> Call:
    return _gradient(Call("AdaptiveAvgPool", [x], {"spatial_rank": rank}), dy)


@_maps("nearest_upsample", "F.interpolate", modes=("nearest", "nearest-exact"))
@_maps("adaptive_avg_pool", "F.interpolate", modes=("area",))
def _interpolate(
    input: Operand,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    modes: Sequence[str],
) -> Call | None:
    valid = align_corners is None and not antialias and (size is None) != (scale_factor is None)
    if mode not in modes or not valid:  # PyTorch says what is wrong
        return None
    rank, exact = len(input.shape) - 2, mode == "nearest-exact"
    if mode == "area":
        if size is None:
            size = list(map(sizes.scaled, sizes.spatial(input, rank), _factors(scale_factor, rank)))
        return _adaptive_avg_pool(input, size, rank=rank)
    recompute = bool(recompute_scale_factor)
    return _nearest(input, size, scale_factor, rank=rank, exact=exact, recompute=recompute)


@_maps("nearest_upsample", "aten.upsample_nearest*.vec", exact=False)
@_maps("nearest_upsample", "aten._upsample_nearest_exact*.vec", exact=True)
def _nearest(
    x: Operand, size: Any, scale_factor: Any, *, rank: int, exact: bool, recompute: bool = False
) -> Call:
    attributes: dict[str, Any] = {"spatial_rank": rank, "exact": exact}
    if size is not None:
        return Call("NearestUpsample", [x], attributes).sized(per_axis(size, rank))
    factors = _factors(scale_factor, rank)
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
def _sized_nearest(x: Operand, size: Any, *factors: float | None, rank: int, exact: bool) -> Call:
    ratios = [1 / f if f and f > 0 else 0 for f in factors] + [0] * (rank - len(factors))
    attributes = {"spatial_rank": rank, "exact": exact, "ratios": ratios}
    return Call("NearestUpsample", [x], attributes).sized(size)


@_maps("nearest_upsample", "aten.upsample_nearest*_backward.default", exact=False)
@_maps("nearest_upsample", "aten._upsample_nearest_exact*_backward.default", exact=True)
def _nearest_backward(
    dy: Operand, size: Any, input_shape: Any, *factors: Any, **bound: Any
) -> Call:
    forward = _sized_nearest(dy, size, *factors, **bound)
    return adjoint(forward.op, forward.attributes, dy, None, input_shape[2:])


@_maps("reflection_pad", "F.pad", "aten.pad.default", modes=("reflect",))
@_maps("border_pad", "F.pad", "aten.pad.default", modes=("replicate", "circular"))
def _pad(
    input: Operand, pad: Any, mode: str = "constant", value: Any = None, *, modes: Sequence[str]
) -> Call | None:
    if mode not in modes or value or len(pad) not in (2, 4, 6):  # PyTorch says what is wrong
        return None
    return _pad_by_mode(input, pad, mode=mode)


@_maps("reflection_pad", "aten.reflection_pad*.default", mode="reflect")
@_maps("border_pad", "aten.replication_pad*.default", mode="replicate")
def _pad_by_mode(x: Operand, pad: Any, *, mode: str, rank: int | None = None) -> Call:
    if any(isinstance(p, torch.Tensor) for p in pad):
        raise Declined("its pads are given as tensors")
    op, attributes = pad_modes.operator_for(pad, mode)
    return Call(op, [x], attributes).with_run_time_pads()


@_maps("reflection_pad", "aten.reflection_pad*_backward.default", mode="reflect")
@_maps("border_pad", "aten.replication_pad*_backward.default", mode="replicate")
def _pad_backward(dy: Operand, x: Operand, pad: Any, **bound: Any) -> Call:
    return _gradient(_pad_by_mode(x, pad, **bound), dy)
