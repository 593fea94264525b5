"""Reading, rewriting and writing ONNX graphs."""
