"""Which operator pads in each mode, and how PyTorch's list of pads becomes its attributes."""

from collections.abc import Sequence
from typing import Any

from unpool.errors import UnpoolError

# In the order of BorderPad's attribute `mode`.
MODES = ("reflect", "replicate", "circular", "symmetric")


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
