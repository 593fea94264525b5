"""Shape ranges: checked against a network's inputs, and made into optimization profiles."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from unpool.errors import UnpoolError

Shape = Sequence[int]
# For each input (min, opt, max), or its one shape. For an input that holds sizes, its values.
Shapes = Mapping[str, Shape | Sequence[Shape]]
_LIMIT = 2**31 - 1


def _range(name: str, given: Any) -> list[list[int]]:
    try:
        shapes = given if len(given) and hasattr(given[0], "__len__") else [given] * 3
        least, usual, most = ([operator.index(n) for n in shape] for shape in shapes)
    except (TypeError, ValueError, KeyError) as error:
        raise UnpoolError(
            f"the range of {name!r} must be (min, opt, max) or a shape, in integers, not {given!r}"
        ) from error
    if not len(least) == len(usual) == len(most):
        raise UnpoolError(f"min, opt and max of {name!r} differ in rank: {least}, {usual}, {most}")
    if not all(0 <= a <= b <= c <= _LIMIT for a, b, c in zip(least, usual, most, strict=True)):
        raise UnpoolError(
            f"the range of {name!r} needs 0 <= min <= opt <= max < 2^31 on every axis, "
            f"not {least}, {usual}, {most}"
        )
    return [least, usual, most]


def fits(shape: Shape, pattern: Shape) -> bool:
    """Whether `shape` agrees with `pattern`, in which -1 stands for any size."""
    return len(shape) == len(pattern) and all(
        wanted in (-1, n) for n, wanted in zip(shape, pattern, strict=True)
    )


def within(shape: Shape, bounds: Sequence[Shape]) -> bool:
    """Whether `shape` lies between the min and the max of (min, opt, max) on every axis."""
    if not bounds:  # TensorRT may keep no range for an input whose size is fixed
        return True
    return all(a <= n <= b for n, a, b in zip(shape, bounds[0], bounds[-1], strict=False))


def add_profiles(
    builder: Any, config: Any, network: Any, shapes: Shapes | Sequence[Shapes] | None
) -> None:
    """Add one profile to `config` for each mapping. Raises UnpoolError for an unsuitable range."""
    profiles = shapes if shapes and isinstance(shapes, Sequence) else [shapes or {}]
    for number, ranges in enumerate(profiles):
        if not isinstance(ranges, Mapping):
            raise UnpoolError(
                f"shapes must map input names to ranges, or be a list of such maps, not {shapes!r}"
            )
        try:
            config.add_optimization_profile(_make_profile(builder, network, ranges))
        except UnpoolError as error:
            if len(profiles) == 1:
                raise
            raise UnpoolError(f"profile {number}: {error}") from error


def _make_profile(builder: Any, network: Any, shapes: Shapes) -> Any:
    inputs = {t.name: t for t in map(network.get_input, range(network.num_inputs))}
    for name in shapes:
        if name not in inputs:
            raise UnpoolError(f"the model has no input {name!r}; it has {list(inputs)}")
    profile = builder.create_optimization_profile()
    for name, tensor in inputs.items():
        pattern = list(tensor.shape)
        why = f"has the dynamic shape {pattern}"
        if tensor.is_shape_tensor:
            pattern, why = [-1] * (pattern[0] if pattern else 1), "holds sizes"
        if name not in shapes:
            if -1 in pattern:
                raise UnpoolError(
                    f"input {name!r} {why}, so it needs a range: give --minShapes, --optShapes "
                    f"and --maxShapes, or shapes={{{name!r}: (min, opt, max)}}"
                )
            continue
        bounds = _range(name, shapes[name])
        for shape in bounds:
            if not fits(shape, pattern):
                raise UnpoolError(f"{shape} does not fit input {name!r}, which takes {pattern}")
        (profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape)(name, *bounds)
    return profile
