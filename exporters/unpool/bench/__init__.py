"""What `unpool bench` measures, and how. It needs PyTorch, as a peer and for device memory."""
