"""Finding the five families in an existing ONNX model, and putting `ai.unpool` nodes there."""

from unpool.passes.convert.driver import convert, convert_model

__all__ = ["convert", "convert_model"]
