"""The one source of types, shapes and constants: what can be proven without running the model."""

from unpool.graph.shapes.analysis import ShapeAnalysis
from unpool.graph.shapes.info import (
    NodeInfo,
    Shape,
    TensorInfo,
    annotation,
    is_static,
    product,
    whole_ratio,
)
from unpool.graph.shapes.symbols import Size

__all__ = [
    "NodeInfo",
    "Shape",
    "ShapeAnalysis",
    "Size",
    "TensorInfo",
    "annotation",
    "is_static",
    "product",
    "whole_ratio",
]
