import pytest
import torch

from unpool import native


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU and the CUDA kernels")


@pytest.fixture(autouse=True, scope="session")
def own_cache_folder(tmp_path_factory):
    """Keeps the tests from using or changing the engines that the user's models have saved."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNPOOL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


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
