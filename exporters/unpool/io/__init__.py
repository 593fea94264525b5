"""Reading and writing model files and their weights, without leaving a partial file."""
