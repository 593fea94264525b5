from unpool.graph.shapes import Shape

__all__ = ["Shape"]
