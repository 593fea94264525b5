import pytest
import torch

from unpool import native


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU and the CUDA kernels")


def pytest_collection_modifyitems(items):
    if not native.cuda_architectures():
        reason = "this build has no CUDA kernels"
    elif not torch.cuda.is_available():
        reason = "PyTorch finds no CUDA GPU"
    else:
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=reason))
