"""The plugins in Python, for installs that had no TensorRT headers to build plugins/ with.

Names, rules and serialized fields are those of the C++ plugins, so each loads the other's engines.
"""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

from onnx_ir import DataType

from unpool import native
from unpool.errors import UnpoolError
from unpool.native import Role, Tensor
from unpool.trt import fields

HOW_TO_GET_CPP = "reinstall unpool with TENSORRT_ROOT set to a TensorRT that has its headers"
# The types that plugins can take, by TensorRT's names.
TYPES = {
    "FLOAT": DataType.FLOAT,
    "HALF": DataType.FLOAT16,
    "BF16": DataType.BFLOAT16,
    "INT8": DataType.INT8,
    "INT32": DataType.INT32,
    "INT64": DataType.INT64,
}
_TYPE_NAMES = {int(dtype): name for name, dtype in TYPES.items()}
_thread = threading.local()


def operators() -> dict[str, native.Op]:
    """Return the operators that have a plugin. TensorRT cannot express a fused one's inputs."""
    return {name: op for name, op in native.table().items() if op.kind.has_plugin}


def take_error() -> str | None:
    """Return and clear the message of this thread's last failed callback."""
    return vars(_thread).pop("error", None)


def _guarded(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a callback's error message, since TensorRT passes on only a status."""

    @wraps(callback)
    def call(*arguments: Any) -> Any:
        try:
            return callback(*arguments)
        except UnpoolError as error:
            _thread.error = str(error)
            raise

    return call


def _tensor(desc: Any, dims: Any, data: int | None = None) -> Tensor:
    return Tensor.of(data, TYPES.get(desc.type.name, 0), tuple(dims))


class _Plugin:
    """The methods of IPluginV3. `creator_class` joins them to a TensorRT package's interfaces."""

    trt: Any

    def __init__(
        self,
        node: native.Node,
        attributes: dict[str, list[float]],
        phase: Any,
        declared_types: list[DataType],
    ) -> None:
        # TensorRT deletes the C++ half of a plugin. If Python then freed this object, the bindings
        # would delete that half again, so the object holds a reference to itself for good.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        for interface in type(self).__bases__[1:]:
            interface.__init__(self)  # type: ignore[misc]
        self.node, self.attributes, self.phase = node, attributes, phase
        # Empty, or the type that the network gives the first input. Clones share the list.
        self.declared_types = declared_types
        self.op = op = node.op
        self.plugin_name, self.plugin_namespace = op.name, native.DOMAIN
        self.plugin_version = str(native.OPSET)
        self.num_outputs = self.node.output_count
        # A size is a shape input, which TensorRT does not count.
        self.inputs = [port for port in op.inputs if port.role is not Role.SIZE]
        self.outputs = op.outputs[: self.node.output_count]
        self.ports = [*self.inputs, *self.outputs]
        self.spatial_rank = int(attributes["spatial_rank"][0])
        self.fields = fields.make(self.trt, op, attributes)
        self.serialized = fields.collection(self.trt, self.fields)

    def get_capability_interface(self, capability: Any) -> "_Plugin":
        return self

    def clone(self) -> "_Plugin":
        return type(self)(self.node, self.attributes, self.phase, self.declared_types)

    def destroy(self) -> None:
        """The object itself is never freed, so it lets go of what it holds."""
        self.__dict__.clear()

    @_guarded
    def get_output_data_types(self, inputs: Sequence[Any]) -> list[Any]:
        self._check_counts(len(inputs), len(self.outputs))
        if TYPES.get(inputs[0].name) not in self.op.dtypes:
            raise self._error(f"its plugin does not take the type of '{self.inputs[0].name}'")
        for port, given in zip(self.inputs, inputs, strict=True):
            if given != self._type_of(port, inputs[0]):
                raise self._error(f"'{port.name}' has the wrong type")
        if not self.declared_types:
            self.declared_types.append(TYPES[inputs[0].name])
        return [self._type_of(port, inputs[0]) for port in self.outputs]

    @_guarded
    def get_output_shapes(self, inputs: list[Any], sizes: list[Any], builder: Any) -> list[Any]:
        self._check_counts(len(inputs), len(self.outputs))
        if sizes and len(sizes[0]) != self.spatial_rank:
            raise self._error(f"'size' must hold {self.spatial_rank} values")
        sources, shapes = [*inputs, *sizes], []
        for output in range(len(self.outputs)):
            rules = self.node.shape_rules(output, len(inputs[0]), len(sources))
            shapes.append(shape := self.trt.DimsExprs(len(rules)))
            for axis, rule in enumerate(rules):
                if rule.axis >= len(sources[rule.input]):
                    raise self._error("the inputs differ in rank")
                shape[axis] = self._evaluate(rule, sources[rule.input][rule.axis], builder)
            if any(self.attributes.get("partial_window", ())):  # a short axis still has one output
                end = len(rules) - any(self.attributes.get("inner_axes", ()))
                for axis in range(end - self.spatial_rank, end):
                    operands = shape[axis], builder.constant(1)
                    shape[axis] = builder.operation(self.trt.DimensionOperation.MAX, *operands)
        return shapes

    def supports_format_combination(self, position: int, tensors: list[Any], inputs: int) -> bool:
        return inputs == len(self.inputs) and self._supports(
            position, tensors[position].desc, tensors[0].desc
        )

    @_guarded
    def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
        """Fail only if both the `max` and the `opt` shapes are refused.

        The `max` shapes are only bounds: they need not fit together, or keep the kernels' limits.
        """
        self._check_counts(len(inputs), len(outputs))

        def check(shape: str) -> None:
            tensors = [_tensor(r.desc, getattr(r, shape)) for r in (*inputs, *outputs)]
            self.node.workspace_size(tensors[: len(inputs)], tensors[len(inputs) :])

        try:
            check("max")
        except UnpoolError:
            check("opt")

    def get_workspace_size(self, inputs: list[Any], outputs: list[Any]) -> int:
        return self.node.workspace_bound(math.prod(inputs[0].max), math.prod(outputs[0].max))

    def get_fields_to_serialize(self) -> Any:
        return self.serialized

    def attach_to_context(self, context: Any) -> "_Plugin":
        return self.clone()

    def set_tactic(self, tactic: int) -> None:
        """There is only the default tactic."""

    @_guarded
    def on_shape_change(self, inputs: list[Any], outputs: list[Any]) -> None:
        self._check_counts(min(len(inputs), len(self.inputs)), len(outputs))

    @_guarded
    def enqueue(
        self,
        inputs: list[Any],
        outputs: list[Any],
        input_data: list[int],
        output_data: list[int],
        workspace: int,
        stream: int,
    ) -> None:
        count, tensors = len(self.inputs), []
        given = zip([*inputs[:count], *outputs], [*input_data[:count], *output_data], strict=True)
        for position, (desc, data) in enumerate(given):
            if not self._supports(position, desc, inputs[0]):
                raise self._error(f"'{self.ports[position].name}' has the wrong type or format")
            tensors.append(_tensor(desc, desc.dims, data))
        scales = inputs[0].scale, outputs[0].scale
        if inputs[0].type.name == "INT8" and min(scales) > 0 and scales[0] != scales[1]:
            raise self._error("its int8 input and output have different scales")
        context = native.Context(
            cuda=1,
            stored_channels_last=inputs[0].format.name != "LINEAR",
            ignore_faults=self.phase == self.trt.TensorRTPhase.BUILD,  # timing data is arbitrary
            stream=stream,
            workspace=workspace,
        )
        self.node.run(tensors[:count], tensors[count:], context)

    def _error(self, cause: str) -> UnpoolError:
        return UnpoolError(f"{self.op.name}: {cause}")

    def _check_counts(self, inputs: int, outputs: int) -> None:
        if inputs != len(self.inputs):
            raise self._error(
                f"got {inputs} tensor inputs; it takes {len(self.inputs)}, "
                "and a size only as a shape input"
            )
        if outputs != len(self.outputs):
            raise self._error(f"has {len(self.outputs)} outputs, not {outputs}")

    def _type_of(self, port: native.Port, value_type: Any) -> Any:
        return getattr(self.trt.DataType, _TYPE_NAMES[port.dtype]) if port.dtype else value_type

    def _evaluate(self, rule: native.AxisRule, n: Any, builder: Any) -> Any:
        if rule.a == 0:
            return builder.constant(rule.b // rule.c)
        steps = ("PROD", rule.a, 1), ("SUM", rule.b, 0), ("FLOOR_DIV", rule.c, 1)
        for name, operand, neutral in steps:
            if operand != neutral:
                operation = getattr(self.trt.DimensionOperation, name)
                n = builder.operation(operation, n, builder.constant(operand))
        return n

    def _channels_last(self, x: Any) -> str:
        """The channels-last format that stores `x` with no padding lanes, or else LINEAR."""
        name = {2: "HWC", 3: "DHWC"}.get(self.spatial_rank)
        channels_first = not any(self.attributes.get("inner_axes", ()))
        if name and channels_first and len(x.dims) == self.spatial_rank + 2 and x.dims[1] > 0:
            if x.type.name == "FLOAT":
                return name
            if x.type.name in ("HALF", "BF16") and x.dims[1] % 8 == 0:
                return f"{name}8"
        return "LINEAR"

    def _takes(self, dtype: DataType | None) -> bool:
        """A weakly typed build may offer any type. Only one float type can replace another."""
        if dtype is None or dtype not in self.op.dtypes:
            return False
        return all(
            dtype == declared or (dtype.is_floating_point() and declared.is_floating_point())
            for declared in self.declared_types
        )

    def _supports(self, position: int, desc: Any, x: Any) -> bool:
        if position == 0:
            formats = "LINEAR", self._channels_last(x)
            return self._takes(TYPES.get(x.type.name)) and x.format.name in formats
        port = self.ports[position]
        wanted = x.format.name if port.role is Role.VALUES else "LINEAR"
        return desc.type == self._type_of(port, x.type) and desc.format.name == wanted


@cache
def creator_class(trt: Any) -> type:
    """Return the IPluginCreatorV3One class for that TensorRT package. It takes an operator."""
    interfaces = trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime
    plugin_class = type("Plugin", (_Plugin, *interfaces), {"trt": trt})

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self, op: native.Op) -> None:
            super().__init__()
            self.op = op
            self.name, self.plugin_namespace = op.name, native.DOMAIN
            self.plugin_version = str(native.OPSET)
            self.fields = fields.make(trt, op, {name: [] for name in op.attributes})
            self.field_names = self.collection = fields.collection(trt, self.fields)

        @_guarded
        def create_plugin(self, name: str, given: Any, phase: Any) -> Any:
            attributes = fields.read(self.op, given)
            return plugin_class(native.Node(self.op.name, attributes), attributes, phase, [])

    return Creator


def creators(trt: Any) -> list[Any]:
    """Return a creator for each of `operators()`. Raises UnpoolError for the lean package."""
    if not hasattr(trt, "TensorFormat"):
        raise UnpoolError(
            f"{trt.__name__} cannot tell a Python plugin how its tensors are stored, so it "
            f"needs the C++ one; {HOW_TO_GET_CPP}"
        )
    return [creator_class(trt)(op) for op in operators().values()]
