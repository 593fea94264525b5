"""Which operator pads in each mode, and how PyTorch's list of pads becomes its attributes."""

from collections.abc import Callable, Sequence
from typing import Any

from unpool.errors import UnpoolError

# In the order of BorderPad's attribute `mode`.
MODES = ("reflect", "replicate", "circular", "symmetric")
REFLECT, REPLICATE, CIRCULAR, SYMMETRIC = range(len(MODES))


def operator_for(pad: Sequence[int], mode: str) -> tuple[str, dict[str, Any]]:
    """Return the operator and attributes for the arguments of `torch.nn.functional.pad`."""
    if mode not in MODES:
        raise UnpoolError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
    if len(pad) not in (2, 4, 6):
        raise UnpoolError(f"pad needs 2, 4 or 6 values, not {len(pad)}")
    # PyTorch lists both ends of the last axis first. ONNX lists all beginnings, then all ends.
    attributes = {"spatial_rank": len(pad) // 2, "pads": (*pad[-2::-2], *pad[::-2])}
    if mode == "reflect":
        return "ReflectionPad", attributes
    return "BorderPad", attributes | {"mode": MODES.index(mode)}


def alignment(
    pads: Sequence[tuple[Any, Any]], equal: Callable[[Any, Any], bool]
) -> dict[str, list[int]]:
    """Return the attributes with which PadToSize gives each axis these pads.

    Args:
        pads: The pads before and after each axis: ints, or symbolic sizes with `+` and `//`.
        equal: Tells whether two symbolic sizes are always equal.

    Raises:
        UnpoolError: If the pads of an axis do not follow from their sum.
    """
    align, margins = [], []
    for begin, end in pads:
        half = (begin + end) // 2
        choices = {
            0: isinstance(begin, int),
            3: isinstance(end, int),
            1: equal(begin, half),
            2: equal(end, half),
        }
        if not any(choices.values()):
            raise UnpoolError("both pads of an axis vary at run time, and not as halves of a total")
        align.append(next(number for number, fits in choices.items() if fits))
        margins.append({0: begin, 3: end}.get(align[-1], 0))
    return {"align": align, "margins": margins}
