"""The portable target: `ai.unpool` nodes rewritten as standard operators that TensorRT parses."""

from unpool.passes.portable.lowering import lower

__all__ = ["lower"]
