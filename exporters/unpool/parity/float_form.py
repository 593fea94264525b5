"""The second check of a quantized model: with its quantization taken out, and so more tightly."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from unpool.errors import UnpoolError
from unpool.io.feeds import Feed
from unpool.parity.backends import OnnxBackend
from unpool.parity.dequantizing import dequantize
from unpool.parity.judging import Judge
from unpool.parity.reference import Trace

# As for every other kind of rounding, the noise is four times the error that it stands for.
_MARGIN = 4


class FloatForm(OnnxBackend):
    """A quantized model without its Q/DQ nodes, on the same provider."""

    def __init__(self, quantized: OnnxBackend, weights: Iterable[np.ndarray]) -> None:
        """`weights` are the reference's. Raises UnpoolError if the model has no such form."""
        self._quantized, self._weights = quantized, list(weights)
        if (found := dequantize(quantized.model, self._weights)) is None:
            raise UnpoolError("it is not made of Q/DQ pairs with constant scales")
        super().__init__(found.model, quantized.provider, [])
        self.name += " without Q/DQ"
        self.computes_in |= quantized.computes_in - {"int8"}
        sizes = {weight.size for weight in self._weights}
        noise: dict[int | None, float] = {}
        for size, doubt in found.doubts:
            key = size if size in sizes else None
            noise[key] = max(noise.get(key, 0.0), _MARGIN * doubt)
        self.weight_noise = tuple(noise.items())

    @cached_property
    def _saturating(self) -> OnnxBackend:
        found = dequantize(self._quantized.model, self._weights, saturates=True)
        assert found is not None
        return OnnxBackend(found.model, self.provider, [])

    def excuse(self, judge: Judge, plain: Trace) -> str | None:
        """Return why a mismatch of this form may be no fault of the quantized model, if it may."""
        try:
            own, quantized, saturated = (
                backend.run(judge.feed) for backend in (self, self._quantized, self._saturating)
            )
        except UnpoolError as error:
            return f"it does not run: {error}"
        if len(own) != len(plain.outputs):
            return None
        expected = {name: each.array for name, each in judge.compare(plain, own).expected.items()}
        errors = _errors(own, expected)
        if (10 * _errors(own, saturated) > errors).any():
            return "values pass the calibrated range, which may stand for a dropped Clip node"
        if (2 * _errors(quantized, expected) <= errors).all():
            return "the reference seems to simulate the quantization"
        return None


def _errors(outputs: Feed, expected: Feed) -> np.ndarray:
    """Return the summed error of each output, or NaN where that has no meaning."""
    pairs = [(array, expected[name]) for name, array in outputs.items()]
    return np.array(
        [
            np.abs(a.astype(np.float64) - b.astype(np.float64)).sum()
            if a.shape == b.shape and a.dtype.kind not in "OU"
            else np.nan
            for a, b in pairs
        ]
    )
