"""Stand-ins for what `Engine` calls, so that its buffers and errors are tested without TensorRT.

The "engine" is one IndexedUnpool plugin in the test host. It is no evidence about TensorRT itself.
"""

import ctypes
from types import SimpleNamespace as Namespace

from plugin_host import BUILD, RUNTIME, Plugin, Spec, parser_fields

FIELDS = parser_fields({"spatial_rank": 1, "kernel_shape": [2]})
LARGEST = (4, 64)
# (min, opt, max) of both inputs, in each optimization profile.
PROFILES = [((0, 1), LARGEST, LARGEST), ((5, 1), (6, 8), (6, 8))]
_PORTS = {"x": "FLOAT", "indices": "INT64", "y": "FLOAT"}


class _Context:
    def __init__(self, kind, workspace):
        self._building = Plugin(kind, "IndexedUnpool", FIELDS, BUILD)
        self._running = Plugin(kind, "IndexedUnpool", FIELDS, RUNTIME)
        self._shapes, self.addresses, self.workspace = {}, {}, workspace
        self._profile = 0

    def set_optimization_profile_async(self, profile, stream):
        self._profile, self._shapes = profile, {}
        return True

    def _inputs(self):
        return [Spec("float32", self._shapes["x"]), Spec("int64", self._shapes["indices"])]

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        least, _, most = PROFILES[self._profile]
        return all(a <= n <= b for n, a, b in zip(shape, least, most, strict=True))

    def infer_shapes(self):
        self._outputs = self._building.outputs(self._inputs())

    def get_tensor_shape(self, name):
        return self._outputs[0].shape

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address != 0 and address % 256 == 0

    def execute_async_v3(self, stream):
        addresses = [self.addresses[name] for name in _PORTS]
        return self._running.try_enqueue(
            self._inputs(), self._outputs, addresses, self.workspace, stream
        )


def runtime_package(kind, workspace):
    """In place of a TensorRT package."""
    context = _Context(kind, workspace)
    engine = Namespace(
        num_io_tensors=len(_PORTS),
        get_tensor_name=list(_PORTS).__getitem__,
        get_tensor_mode=lambda name: Namespace(name="OUTPUT" if name == "y" else "INPUT"),
        get_tensor_dtype=lambda name: Namespace(name=_PORTS[name]),
        get_tensor_location=lambda name: Namespace(name="DEVICE"),
        get_tensor_format_desc=lambda name: "Row major linear format (kLINEAR)",
        get_tensor_shape=lambda name: (-1, -1),
        get_tensor_profile_shape=lambda name, profile: PROFILES[profile],
        num_optimization_profiles=len(PROFILES),
        create_execution_context=lambda: context,
    )

    class Package:
        ILogger = object
        stand_in = engine

        def Runtime(logger):
            return Namespace(deserialize_cuda_engine=lambda p: engine if p == b"plan" else None)

    return Package


class _HostMemory:
    def __init__(self, size):
        self._bytes = ctypes.create_string_buffer(size + 256)

    def __int__(self):
        return -(-ctypes.addressof(self._bytes) // 256) * 256


def open_host_as_gpu(number):
    """In place of `open_gpu`: PyCUDA's calls, on host memory."""
    stack = []
    driver = Namespace(
        Error=MemoryError,
        Context=Namespace(pop=stack.pop),
        Stream=lambda: Namespace(handle=0, synchronize=lambda: stack[-1]),
        mem_alloc=_HostMemory,
        memcpy_htod_async=lambda to, x, _: ctypes.memmove(to, x.ctypes.data, x.nbytes),
        memcpy_dtoh_async=lambda x, source, _: ctypes.memmove(x.ctypes.data, source, x.nbytes),
    )
    context = Namespace(push=lambda: stack.append(number))
    return driver, Namespace(retain_primary_context=lambda: context)
