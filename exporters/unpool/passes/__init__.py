"""Graph rewrites, as onnx-ir passes. Each back end holds the list of those that it runs.

`convert` puts `ai.unpool` operators in, `optimize` fuses them, and `portable` takes them out.
"""
