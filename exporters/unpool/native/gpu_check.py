"""Finding out whether the CUDA kernels really run on this machine."""

import ctypes

from unpool.native import libraries


def toolkit_version() -> str | None:
    """Return the version of CUDA that built the kernels, such as "12.6", or None without any."""
    version = libraries.load("kernels").unpool_cuda_version()
    return f"{version // 1000}.{version % 1000 // 10}" if version else None


def launch_failure() -> str | None:
    """Launch a kernel on the current GPU. Return why that failed, or None if it ran.

    This creates a CUDA context if the thread has none.
    """
    function = libraries.load("kernels").unpool_cuda_test
    function.restype = ctypes.c_char_p
    return message.decode(errors="replace") if (message := function()) else None
