"""How much one operation may round, and random noise of that size.

`verify` runs the reference with this noise added after every operation. How far an element of the
output then moves shows how far rounding could have moved it.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from unpool.io.feeds import FLOAT_TYPES

# The largest relative noise. Half types get four times their own rounding error. float32 gets 256
# times, because long sums, Winograd convolutions and approximations are all computed in float32.
# float64 gets the error of float32, in which ONNX stores attributes such as an epsilon.
_RELATIVE = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2**-16, "float64": 2**-24}
# The largest absolute noise, which stands for underflow.
_ABSOLUTE = {"bfloat16": 1e-35, "float16": 2**-23, "float32": 1e-35, "float64": 1e-300}
# Four times the error of a step of 1/127, as a share of a tensor's largest magnitude.
_INT8_NOISE = 2**-6
# Runtimes approximate these functions to an absolute error, however small the result.
# The names are ONNX's and PyTorch's, in lower case and without underscores.
_FLOAT32_FUNCTION_ERRORS = {
    **dict.fromkeys(("sigmoid", "tanh", "erf", "sin", "cos", "expm1", "log1p"), 2**-22),
    **dict.fromkeys(("elu", "celu", "selu", "softplus", "logsoftmax"), 2**-22),
    **dict.fromkeys(("gelu", "silu", "swish", "mish", "logsigmoidforward"), 2**-19),
}


class Rounding(NamedTuple):
    """The rounding that one check allows for."""

    dtype: str  # the least precise floating-point type on either side
    tf32: bool = False  # products may be computed from 10 bits of each float32 factor
    int8: bool = False  # only one side quantizes its convolutions and matrix products
    rounds_inputs: bool = False  # the sides differ in precision, so even a copy may be rounded
    on_gpu: bool = False  # a GPU computes functions in the half type, and a CPU in float32
    # Pairs of a weight's number of elements and its noise, as a share of its largest element.
    # The number None stands for all others.
    weight_noise: tuple[tuple[int | None, float], ...] = ()

    @property
    def relative(self) -> float:
        return max(_RELATIVE[self.dtype], _RELATIVE["float16"] if self.tf32 else 0)

    @property
    def absolute(self) -> float:
        return _ABSOLUTE[self.dtype]

    @property
    def quantization(self) -> float:
        """The noise at a product, residual sum or pool, relative to a tensor's largest element."""
        return _INT8_NOISE if self.int8 else 0.0

    @property
    def whole_limit(self) -> float:
        """Whole numbers up to this are never rounded, and may be counts or positions."""
        return 0.0 if self.int8 or self.int8_weights else 0.5 / _RELATIVE[self.dtype]

    @property
    def int8_weights(self) -> bool:
        """Whether some weight has all the noise of its rounding to int8."""
        return any(noise > _INT8_NOISE / 4 for _, noise in self.weight_noise)

    @property
    def is_half(self) -> bool:
        return self.dtype.endswith("float16")

    @property
    def for_constants(self) -> "Rounding":
        """Constants such as anchors are computed ahead of time, in float32 or wider."""
        return Rounding("float64" if self.dtype == "float64" else "float32")

    def share_of_largest(self, quantized: bool, weight_size: int | None) -> float:
        """The noise of a tensor, relative to its largest element.

        Args:
            quantized: Whether an int8 model would quantize it.
            weight_size: Its number of elements, if it is a constant.
        """
        by_size = dict(self.weight_noise if weight_size else ())
        return max(self.quantization * quantized, by_size.get(weight_size, by_size.get(None, 0.0)))

    def function_error(self, operator: str) -> float:
        """The absolute error of an ONNX or PyTorch operator, which is 0 for most."""
        error = _FLOAT32_FUNCTION_ERRORS.get(operator.replace("_", "").lower(), 0.0)
        return self.relative / 2 if error and self.is_half and self.on_gpu else error

    def __str__(self) -> str:
        if self.int8_weights:
            return "int8 weights"
        return "int8" if self.int8 else "TF32" if self.tf32 and not self.is_half else self.dtype


def least_precise(types: Collection[str]) -> str:
    return next((name for name in FLOAT_TYPES if name in types), "float32")


def rounding_between(
    reference_types: Collection[str], model_types: Collection[str], *, tf32: bool, on_gpu: bool
) -> Rounding:
    """Choose the rounding from the types that each side computes in; "int8" means Q/DQ nodes."""
    int8 = ("int8" in reference_types) != ("int8" in model_types)
    theirs, ours = least_precise(reference_types), least_precise(model_types or reference_types)
    return Rounding(least_precise({theirs, ours}), tf32, int8, int8 or theirs != ours, on_gpu)


def add_noise(
    x: Any, uniform: Any, rounding: Rounding, *, share: float = 0.0, error: float = 0.0
) -> Any:
    """Return `x` moved as rounding might move it. `onnx_noise` builds the same formula as nodes.

    `x` is a NumPy or PyTorch array in float32 or float64, and `uniform` one of random numbers
    between -1 and 1. `share` is from `Rounding.share_of_largest`, and `error` is a function's
    absolute error.
    """
    size = abs(x)
    noise = uniform * ((size.round() != size) | (size > rounding.whole_limit))
    absolute = rounding.absolute
    if share and np.prod(size.shape):
        absolute = share * size.max()
    return x * (1 + noise * rounding.relative) + noise * absolute + uniform * error
