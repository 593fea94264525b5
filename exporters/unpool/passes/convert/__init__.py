"""Finding pools, unpools, upsamples and pads in an ONNX model, and putting our operators there."""

from unpool.passes.convert.driver import CONVERSIONS, convert, convert_model

__all__ = ["CONVERSIONS", "convert", "convert_model"]
