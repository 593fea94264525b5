"""ONNX Runtime: sessions, and the rewrites that each of its providers gets."""
