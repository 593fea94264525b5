"""Recognising nodes, and `UnpoolNode`: the one place that checks and reads an `ai.unpool` node."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple, TypeAlias, TypeGuard, TypeVar

import numpy as np
import onnx_ir as ir

from unpool import native
from unpool.errors import UnpoolError
from unpool.native import DOMAIN, Kind, Port, Role, pad_modes

WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "pads", "dilations")
# The name in ONNX's Pad of each of our pad modes that it has.
ONNX_PAD_MODES = {
    pad_modes.REFLECT: "reflect",
    pad_modes.REPLICATE: "edge",
    pad_modes.CIRCULAR: "wrap",
}
_ATTRIBUTE_TYPES = {
    Kind.INT: ir.AttributeType.INT,
    Kind.INTS: ir.AttributeType.INTS,
    Kind.FLOATS: ir.AttributeType.FLOATS,
}
# These tell TensorRT's parser which plugin to take, and which input holds sizes.
_NAMESPACE = "plugin_namespace"
_VERSION = "plugin_version"
_SHAPE_INPUTS = "tensorrt_plugin_shape_input_indices"
_PARSER_ATTRIBUTES = frozenset((_NAMESPACE, _VERSION, _SHAPE_INPUTS))
_CACHED = 4096

# Inputs by position, with None for an absent one, or by the names in the operator's table entry.
Inputs: TypeAlias = Sequence[ir.Value | None] | Mapping[str, ir.Value | None]
# Gives the element type and the shape of a value, each None if it is unknown.
Describer: TypeAlias = Callable[[ir.Value], tuple[ir.DataType | None, Sequence[Any] | None]]
SizeT = TypeVar("SizeT")
# Attributes as (name, value) pairs, with tuples for lists, so that they can be a cache's key.
_Pairs: TypeAlias = tuple[tuple[str, Any], ...]


def is_ours(node: ir.Node | None, *op_types: str) -> bool:
    """Return whether this is an `ai.unpool` node, and one of `op_types` if any are given."""
    return node is not None and node.domain == DOMAIN and (not op_types or node.op_type in op_types)


def is_standard(node: ir.Node | None, *op_types: str) -> TypeGuard[ir.Node]:
    """Return whether this is a node of one of the standard operators `op_types`."""
    return node is not None and node.domain == "" and node.op_type in op_types


def _pairs_of(node: ir.Node) -> _Pairs:
    items = node.attributes.data.items()
    return tuple([(name, each.value) for name, each in items if name not in _PARSER_ATTRIBUTES])


def _pairs(attributes: Mapping[str, Any]) -> _Pairs:
    items = (item for item in attributes.items() if item[0] not in _PARSER_ATTRIBUTES)
    return tuple([(name, tuple(v) if isinstance(v, list | np.ndarray) else v) for name, v in items])


def _as_lists(pairs: _Pairs) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in pairs}


class Window(NamedTuple):
    """A sliding window along one spatial axis."""

    kernel: int
    stride: int
    dilation: int
    pad_begin: int
    pad_end: int

    @property
    def extent(self) -> int:
        """The distance from the window's first element to its last, inclusive."""
        return (self.kernel - 1) * self.dilation + 1


class _Kernel(native.Node):
    """A kernel that remembers its answers, since most nodes of a model ask the same few things."""

    def __init__(self, op_type: str, attributes: _Pairs) -> None:
        super().__init__(op_type, dict(attributes))
        self._attributes = attributes

    @lru_cache(maxsize=_CACHED)  # noqa: B019
    def rules(self, output: int, rank: int, input_count: int) -> list[tuple[int, ...]]:
        """Return (input, axis, a, b, c) for each axis: its size is (a * n + b) // c."""
        rules = self.shape_rules(output, rank, input_count)
        return [(rule.input, rule.axis, rule.a, rule.b, rule.c) for rule in rules]

    @lru_cache(maxsize=_CACHED)  # noqa: B019
    def check(self, *inputs: tuple[ir.DataType, tuple[int, ...]] | None) -> None:
        """Raise UnpoolError if inputs of these types and shapes are refused."""
        self.infer([each and native.Tensor.of(None, *each) for each in inputs])

    def onnx_attributes(self, inputs: Sequence[ir.Value | None]) -> list[ir.Attr]:
        """Return the attributes of a node with these inputs. Nodes share them."""
        ports = enumerate(zip(self.op.inputs, inputs, strict=False))
        return self._onnx_attributes(
            *(i for i, (port, value) in ports if port.role is Role.SIZE and value is not None)
        )

    @lru_cache(maxsize=_CACHED)  # noqa: B019
    def _onnx_attributes(self, *size_inputs: int) -> list[ir.Attr]:
        result = [ir.AttrString(_NAMESPACE, DOMAIN), ir.AttrString(_VERSION, str(native.OPSET))]
        if size_inputs:
            result.append(ir.AttrInt64s(_SHAPE_INPUTS, size_inputs))
        for name, given in self._attributes:
            kind = self.op.attributes[name].kind
            value = _first(given) if kind is Kind.INT else _listed(given)
            result.append(ir.Attr(name, _ATTRIBUTE_TYPES[kind], value))
        return result


_cached_kernel = lru_cache(maxsize=_CACHED)(_Kernel)


def _checked_kernel(op_type: str, attributes: _Pairs) -> _Kernel:
    if op_type not in native.table():
        raise UnpoolError(f"{op_type}: {DOMAIN} has no such operator")
    try:
        return _cached_kernel(op_type, attributes)
    except TypeError:  # a value that cannot be a key
        return _Kernel(op_type, attributes)


class UnpoolNode:
    """A checked view of an `ai.unpool` node. All that it knows comes from the kernels' table.

    Attributes:
        node: The node itself.
        op: The operator's entry in the table.
        attributes: The attributes that the node sets, as numbers and lists.
    """

    def __init__(self, node: ir.Node, attributes: Mapping[str, Any] | None = None) -> None:
        """Check the operator's name, its attributes, and which inputs and outputs are present.

        Args:
            node: An `ai.unpool` node.
            attributes: Used in place of the node's own, where those refer to a function's.

        Raises:
            UnpoolError: The node is malformed. The message names the cause.
        """
        self.node = node
        pairs = _pairs_of(node) if attributes is None else _pairs(attributes)
        self.attributes = _as_lists(pairs)
        self._kernel = _checked_kernel(node.op_type, pairs)
        self.op = self._kernel.op
        self._input_count = _count_inputs(self.op, node.inputs)
        if len(node.outputs) != self._kernel.output_count:
            raise UnpoolError(
                f"{self.op.name}: has {self._kernel.output_count} outputs, not {len(node.outputs)}"
            )

    @classmethod
    def match(cls, node: ir.Node | None, *op_types: str) -> UnpoolNode | None:
        """Return the view if `node` is a well-formed node of ours, and of `op_types` if given."""
        if node is None or not is_ours(node, *op_types):
            return None
        try:
            return cls(node)
        except UnpoolError:
            return None

    @property
    def op_type(self) -> str:
        return self.op.name

    @property
    def x(self) -> ir.Value:
        """The first input, whose type and rank the other ports follow."""
        x = self.node.inputs[0]
        assert x is not None
        return x

    @property
    def y(self) -> ir.Value:
        """The first output."""
        return self.node.outputs[0]

    @property
    def inputs(self) -> dict[str, ir.Value]:
        """The inputs that are present, by name. `make_node` takes such a dictionary."""
        return {port.name: value for port, value in self.input_ports()}

    @property
    def outputs(self) -> dict[str, ir.Value]:
        """The outputs, by name."""
        return {port.name: value for port, value in self.output_ports()}

    def input_ports(self) -> Iterator[tuple[Port, ir.Value]]:
        """Yield each input that is present, with its entry in the table."""
        pairs = zip(self.op.inputs, self.node.inputs, strict=False)
        return ((port, value) for port, value in pairs if value is not None)

    def output_ports(self) -> Iterator[tuple[Port, ir.Value]]:
        """Yield each output, with its entry in the table."""
        return zip(self.op.outputs, self.node.outputs, strict=False)

    @property
    def spatial_rank(self) -> int:
        return _first(self.attributes["spatial_rank"])

    @property
    def inner_axes(self) -> int:
        """The number of axes after the spatial ones: 0 is channels-first, 1 is channels-last."""
        return _first(self.attributes.get("inner_axes", 0))

    @property
    def layout(self) -> tuple[int, int]:
        """`(spatial_rank, inner_axes)`. Two nodes read a tensor alike if these are equal."""
        return self.spatial_rank, self.inner_axes

    def spatial(self, shape: Sequence[SizeT] | None) -> tuple[SizeT, ...] | None:
        """Return the spatial sizes within the shape of one of the node's tensors, if known."""
        end = -1 if shape is None else len(shape) - self.inner_axes
        if shape is None or end < self.spatial_rank:
            return None
        return tuple(shape[end - self.spatial_rank : end])

    def per_axis(self, name: str, default: Any = None) -> list[Any]:
        """Return an attribute that has a number for each spatial axis, or `default` for each."""
        return _listed(self.attributes.get(name, [default] * self.spatial_rank))

    @property
    def pads(self) -> list[tuple[int, int]]:
        """The padding before and after each spatial axis; zeros if the node sets none."""
        rank = self.spatial_rank
        pads = self.attributes.get("pads", [0] * 2 * rank)
        return list(zip(pads[:rank], pads[rank:], strict=True))

    @property
    def windows(self) -> list[Window]:
        """The sliding window of each spatial axis, defaults filled in; empty if it has none."""
        if "kernel_shape" not in self.attributes:
            return []
        kernels = self.per_axis("kernel_shape")
        strides = self.per_axis("strides") if "strides" in self.attributes else kernels
        axes = zip(kernels, strides, self.per_axis("dilations", 1), self.pads, strict=True)
        return [Window(kernel, stride, dilation, *pads) for kernel, stride, dilation, pads in axes]

    @property
    def window_attributes(self) -> dict[str, list[int]]:
        """`windows` as the four attributes that give another node the same window."""
        if not self.windows:
            return {}
        kernels, strides, dilations, begins, ends = map(list, zip(*self.windows, strict=True))
        lists = kernels, strides, begins + ends, dilations
        return dict(zip(WINDOW_ATTRIBUTES, lists, strict=True))

    def output_dtype(self, output: int, x_dtype: ir.DataType | None) -> ir.DataType | None:
        """Return an output's element type, given that of `x`."""
        fixed = self.op.outputs[output].dtype
        return ir.DataType(fixed) if fixed else x_dtype

    def output_shape(
        self, output: int, rank: int, size_of: Callable[[int, int], Any]
    ) -> tuple[Any, ...]:
        """Apply the operator's shape rule, in whatever arithmetic the caller's sizes have.

        Args:
            output: Which output.
            rank: The rank of `x`.
            size_of: `size_of(i, axis)` gives that size of input `i`. For an input whose role is
                SIZE it gives that element. It may return None, or anything with `*`, `+` and `//`.

        Returns:
            The output's sizes, with None for those that depend on a None. On `partial_axes` the
            caller must raise a size to 1 itself, unless it is an `int`.

        Raises:
            UnpoolError: The operator does not take this rank, or has no way to tell its size.
        """
        sizes = []
        for source, axis, a, b, c in self._kernel.rules(output, rank, self._input_count):
            n = size_of(source, axis) if a else 0
            sizes.append(n if n is None or (a == c and b == 0) else (n * a + b) // c)
        for axis in self.partial_axes(len(sizes)):
            if isinstance(sizes[axis], int):
                sizes[axis] = max(sizes[axis], 1)
        return tuple(sizes)

    def partial_axes(self, rank: int) -> Sequence[int]:
        """Return the output's axes that have a size of 1 where the shape rule gives less."""
        is_partial = _first(self.attributes.get("partial_window", 0))
        return (self.spatial(range(rank)) or ()) if is_partial else ()

    def check_inputs(
        self, dtypes: Sequence[ir.DataType | None], shapes: Sequence[Sequence[Any] | None]
    ) -> None:
        """Refuse what the kernels would refuse, as far as the types and shapes are known.

        Args:
            dtypes: The element type at each input position, or None.
            shapes: The shape at each input position, or None. Only an `int` is a known size.

        Raises:
            UnpoolError: The kernels would refuse these inputs.
        """
        name = self.op.name
        tensors: list[Any] = []
        if dtypes[0] is not None and dtypes[0] not in self.op.dtypes:
            raise UnpoolError(f"{name} does not take {dtypes[0].name.lower()}")
        least_rank, complete = self.spatial_rank + self.inner_axes, True
        for i, port in enumerate(self.op.inputs[: self._input_count]):
            tensors.append(None)
            if self.node.inputs[i] is None:
                continue
            dtype, shape = dtypes[i], shapes[i]
            wanted = ir.DataType(port.dtype) if port.dtype else dtypes[0]
            if wanted is not None and dtype not in (None, wanted):
                raise UnpoolError(f"{name}: '{port.name}' must be {wanted.name.lower()}")
            if i == 0 and shape is not None and len(shape) < least_rank:
                raise UnpoolError(f"{name}: '{port.name}' must have at least {least_rank} axes")
            static = shape is not None and all(isinstance(n, int) and n >= 0 for n in shape)
            if port.role is Role.SIZE:
                complete = False
                if static and tuple(shape or ()) != (self.spatial_rank,):
                    raise UnpoolError(f"{name}: '{port.name}' must hold {self.spatial_rank} sizes")
            elif static and wanted is not None:
                tensors[-1] = wanted, tuple(shape or ())
            else:
                complete = False
        if complete:
            self._kernel.check(*tensors)

    def normalize(self) -> None:
        """Give a hand-made node the attribute types and extras that TensorRT's parser needs."""
        self.node.resize_inputs(self._input_count)
        self.update({})

    def update(self, changes: native.Attributes) -> None:
        """Set attributes of the node, which must keep its number of outputs.

        Raises:
            UnpoolError: The kernels refuse the new attributes. Nothing has been changed.
        """
        pairs = _pairs({**self.attributes, **changes})
        self._kernel, self.attributes = _checked_kernel(self.op_type, pairs), _as_lists(pairs)
        self.node.attributes.data = {
            a.name: a for a in self._kernel.onnx_attributes(self.node.inputs)
        }


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, Real) else list(value)


def _first(value: Any) -> int:
    return value if type(value) is int else int(_listed(value)[0])


def _count_inputs(op: native.Op, inputs: Sequence[ir.Value | None]) -> int:
    """Return the number of positions up to the last input that is present."""
    count = len(inputs)
    while count and inputs[count - 1] is None:
        count -= 1
    if count > len(op.inputs):
        raise UnpoolError(f"{op.name}: got {count} inputs; it takes at most {len(op.inputs)}")
    for i, port in enumerate(op.inputs):
        if not port.optional and (i >= count or inputs[i] is None):
            raise UnpoolError(f"{op.name}: an input is missing: '{port.name}'")
    return count


def _as_annotated(value: ir.Value) -> tuple[ir.DataType | None, Sequence[Any] | None]:
    return value.dtype, None if value.shape is None else value.shape.dims


def make_node(
    op: str,
    inputs: Inputs,
    attributes: native.Attributes,
    name: str | None = None,
    describe: Describer = _as_annotated,
) -> ir.Node:
    """Make an `ai.unpool` node that is in no graph yet.

    Its outputs are annotated from what `describe` says, so they are only as true as that.

    Args:
        op: The operator's name.
        inputs: A list by position, with None for an absent input, or a dictionary by name.
        attributes: The operator's attributes, as numbers and lists.
        name: The node's name.
        describe: Gives an input's type and shape. The default reads its annotations.

    Raises:
        UnpoolError: The kernels refuse the attributes, or the inputs as they are described.
            Nothing has been changed.
    """
    kernel = _checked_kernel(op, _pairs(attributes))
    if isinstance(inputs, Mapping):
        if unknown := inputs.keys() - {port.name for port in kernel.op.inputs}:
            raise UnpoolError(f"{op}: has no input '{min(unknown)}'")
        inputs = [inputs.get(port.name) for port in kernel.op.inputs]
    given = list(inputs[: _count_inputs(kernel.op, inputs)])
    onnx_attributes = kernel.onnx_attributes(given)
    node = ir.Node(DOMAIN, op, given, onnx_attributes, num_outputs=kernel.output_count, name=name)
    try:
        _annotate_outputs(UnpoolNode(node), describe)
    except UnpoolError:
        node.resize_inputs(0)
        raise
    return node


def _annotate_outputs(view: UnpoolNode, describe: Describer) -> None:
    inputs = view.node.inputs
    dtypes, shapes = zip(*[(None, None) if v is None else describe(v) for v in inputs], strict=True)
    view.check_inputs(dtypes, shapes)

    def size_of(i: int, axis: int) -> int | ir.SymbolicDim | None:
        shape = shapes[i] or ()
        if view.op.inputs[i].role is Role.SIZE or axis >= len(shape):
            return None
        n = shape[axis]
        return n if isinstance(n, int) and n >= 0 else None

    x_shape = shapes[0]
    for i, output in enumerate(view.node.outputs):
        if dtype := view.output_dtype(i, dtypes[0]):
            output.dtype = dtype
        if x_shape is None:
            continue
        sizes = view.output_shape(i, len(x_shape), size_of)
        # A size that passes through unchanged keeps its name.
        rules = view._kernel.rules(i, len(x_shape), len(inputs))
        names = [
            x_shape[axis] if (source, a, b) == (0, c, 0) else None
            for source, axis, a, b, c in rules
        ]
        output.shape = ir.Shape(
            [
                name if n is None and isinstance(name, ir.SymbolicDim) else n
                for n, name in zip(sizes, names, strict=True)
            ]
        )
