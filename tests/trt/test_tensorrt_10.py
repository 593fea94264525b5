"""Both plugins under TensorRT 10: its lean runtime's registry, and the oldest bindings we support.

It cannot share a process with TensorRT 11, so `./run test` installs it into a folder of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from unpool.native import libraries

HERE = Path(__file__).parent
FOLDER = Path(os.environ.get("UNPOOL_TEST_TENSORRT_10") or Path(sys.prefix, "tensorrt-10"))
pytestmark = pytest.mark.skipif(
    not (FOLDER / "tensorrt_lean_bindings").is_dir(),
    reason="TensorRT 10 is not installed; `./run test` installs it on x86-64, up to Python 3.12",
)
needs_cpp = pytest.mark.skipif(
    not libraries.find("tensorrt"),
    reason="libunpool_trt.so was not built: it needs TensorRT's headers",
)

REGISTER = {
    "cpp": "import unpool; unpool.load_plugins()",
    # The loader refuses the lean bindings for the Python plugin, as they cannot pass it a format.
    "python": "trt.TensorFormat = None\n"
    "from unpool.trt import plugin\n"
    "creators = plugin.creators(trt)\n"
    "assert all(trt.get_plugin_registry().register_creator(c, 'ai.unpool') for c in creators)",
}
CREATE = """
import gc, numpy as np, tensorrt_lean as trt
assert trt.__version__.startswith("10.")
{register}
from unpool.trt import plugin
from unpool.trt.fields import read
registry = trt.get_plugin_registry()
found = [c.name for c in registry.all_creators if c.plugin_namespace == "ai.unpool"]
assert sorted(found) == sorted(plugin.operators())

given = {{"spatial_rank": [2], "kernel_shape": [2, 3], "return_indices": [1]}}
arrays = {{name: np.array(values, np.int32) for name, values in given.items()}}
fields = [trt.PluginField(name, a, trt.PluginFieldType.INT32) for name, a in arrays.items()]
creator = registry.get_creator("IndexedMaxPool", "1", "ai.unpool")
assert set(given) <= {{field.name for field in creator.field_names}}
for phase in trt.TensorRTPhase.BUILD, trt.TensorRTPhase.RUNTIME:
    made = creator.create_plugin("node", trt.PluginFieldCollection(fields), phase)
    assert isinstance(made, trt.IPluginV3)
    if {kind!r} == "python":  # the bindings have no way to call these on a C++ plugin
        clone = made.clone()
        del made
        gc.collect()
        assert read(clone.op, clone.get_fields_to_serialize()) == given
"""


def python_with_tensorrt_10(tmp_path, *arguments):
    (tmp_path / "tensorrt_lean.py").write_text(
        "from tensorrt_lean_bindings import *\nfrom tensorrt_lean_bindings import __version__\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), str(FOLDER), os.getenv("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path, "UNPOOL_TENSORRT": "tensorrt_lean"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("kind", [pytest.param("cpp", marks=needs_cpp), "python"])
def test_the_registry_makes_plugins(kind, tmp_path):
    python_with_tensorrt_10(tmp_path, "-c", CREATE.format(register=REGISTER[kind], kind=kind))


@needs_cpp
def test_cloning_and_serializing_through_the_test_host(tmp_path):
    """The host makes TensorRT's C++ calls, which reach the Python plugin through the bindings."""
    if not libraries.path("kernels").with_name("libunpool_trt_host.so").exists():
        pytest.skip("the test host needs -DUNPOOL_TEST_HOST=ON")
    chosen = "same_bytes or damaged_fields or test_formats or scales"
    arguments = "-m", "pytest", HERE / "test_plugins.py", "-m", "not gpu", "-k", chosen
    summary = python_with_tensorrt_10(tmp_path, *arguments).splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary
