"""Running our operators on the int8 values of a quantized model.

    Q(Pool(DQ(q)))    becomes    Pool(q)

Dequantizing keeps the order of values and keeps different ones apart, so an operator that only
selects and copies gives the same result, and the same indices, on either side of it.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.graph import dataflow
from unpool.graph.builder import Builder, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode, is_standard
from unpool.graph.shapes import ShapeAnalysis
from unpool.passes.base import Pass

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_POOLS = ("IndexedMaxPool", "AdaptiveMaxPool")
_COPIES = ("NearestUpsample", "ReflectionPad", "BorderPad", "PadToSize", "IndexedUnpool")
_INTEGER_CLIP_OPSET = 12


class _Scale(NamedTuple):
    """The parameters of a Q or DQ node that has one scale for the whole tensor."""

    step: float
    zero_point: int
    float_type: np.dtype
    integer_type: np.dtype

    def operands(self, builder: Builder) -> list[ir.Value]:
        numbers = (self.step, self.float_type), (self.zero_point, self.integer_type)
        return [builder.constant(np.array(number, dtype)) for number, dtype in numbers]


class RunOnInt8(Pass):
    """Moves our nodes between QuantizeLinear and DequantizeLinear, wherever that is exact."""

    def __init__(self, provider: str) -> None:
        """`provider` is "cpu", "cuda" or "tensorrt"."""
        super().__init__()
        self._provider = provider

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        if not any(is_standard(node, _DQ) for node in model.graph):
            return 0
        return _Rewriter(model, shapes, self._provider).run()


class _Rewriter:
    def __init__(self, model: ir.Model, shapes: ShapeAnalysis, provider: str) -> None:
        self._model, self._shapes, self._provider = model, shapes, provider
        self._not_negative: set[ir.Value] = set()  # integers that are at least their zero point

    def run(self) -> int:
        graph, count = self._model.graph, 0
        if self._provider == "cpu":
            count += sum(map(self._make_unsigned, list(graph)))
        copies = [node for node in reversed(graph) if UnpoolNode.match(node, *_COPIES)]
        count += sum(map(self._quantize_first, copies))
        for node in list(graph):
            if node.graph is None:
                continue
            if is_standard(node, _Q):
                count += self._cancel(node)
            elif is_standard(node, "Relu"):
                count += self._move_relu(node)
            elif UnpoolNode.match(node, *_POOLS, *_COPIES):
                count += self._dequantize_last(node)
        return count

    def _scale(self, node: ir.Node | None, op_type: str) -> _Scale | None:
        if node is None or not is_standard(node, op_type) or node.graph is not self._model.graph:
            return None
        if len(node.inputs) < 3 or {"output_dtype", "precision"} & set(node.attributes):
            return None
        step, zero = (None if x is None else self._shapes.constant(x) for x in node.inputs[1:])
        if step is None or zero is None or step.size != 1 or zero.size != 1:
            return None
        integers = ("int8",) if self._provider == "tensorrt" else ("int8", "uint8")
        if zero.dtype.name not in integers or step.dtype.name not in ("float32", "float16"):
            return None
        limits = np.finfo(step.dtype)
        if not float(limits.smallest_normal) <= step.item() <= float(limits.max) / 256:
            return None
        return _Scale(step.item(), zero.item(), step.dtype, zero.dtype)

    def _source(self, node: ir.Node) -> tuple[ir.Node, ir.Value, _Scale] | None:
        """The DQ node that gives a node its first input, with its integers and its scale."""
        dequantizer = None if node.inputs[0] is None else node.inputs[0].producer()
        scale = self._scale(dequantizer, _DQ)
        if dequantizer is None or scale is None or dequantizer.inputs[0] is None:
            return None
        return dequantizer, dequantizer.inputs[0], scale

    def _make_unsigned(self, node: ir.Node) -> bool:
        """On x86 the CPU provider's int8 convolutions need uint8 activations.

        It converts an adjacent Q and DQ itself, but no longer once a node stands between them.
        """
        scale = self._scale(node, _Q)
        if scale is None or scale.integer_type != np.int8:
            return False
        readers = dataflow.element_readers(node.outputs[0])
        is_weight = node.inputs[0] is None or node.inputs[0].is_initializer()
        if is_weight or any(self._scale(reader, _DQ) != scale for reader in readers):
            return False
        zero_point = Builder(self._model, node).constant(np.uint8(scale.zero_point + 128))
        for each in filter(None, (node, *readers)):
            each.replace_input_with(2, zero_point)
        node.outputs[0].dtype = ir.DataType.UINT8
        return True

    def _cancel(self, quantizer: ir.Node) -> bool:
        """Q(DQ(q)) is q, if the two have one scale."""
        source, result = self._source(quantizer), quantizer.outputs[0]
        if source is None or source[2] != self._scale(quantizer, _Q) or result.is_graph_output():
            return False
        result.replace_all_uses_with(source[1])
        self._release(source[0])
        remove_dead([quantizer, source[0]])
        return True

    def _release(self, dequantizer: ir.Node) -> None:
        """Let the readers of a DQ node's shape read that of its input."""
        for reader, i in dequantizer.outputs[0].uses():
            if is_standard(reader, "Shape", "Size"):
                reader.replace_input_with(i, dequantizer.inputs[0])

    def _quantize_first(self, node: ir.Node) -> bool:
        """Q(Copy(x)) becomes Q(Copy(DQ(Q(x)))), for `_dequantize_last` and `_cancel` to finish."""
        scales = {self._scale(reader, _Q) for reader in dataflow.element_readers(node.outputs[0])}
        source = self._source(node)
        if len(scales) != 1 or (scale := scales.pop()) is None:
            return False
        if (source and source[2] == scale) or (
            node.op_type == "IndexedUnpool" and scale.zero_point
        ):
            return False
        builder = Builder(self._model, node)
        integers = builder.op(_Q, node.inputs[0], *(operands := scale.operands(builder)))
        node.replace_input_with(0, builder.op(_DQ, integers, *operands))
        return True

    def _dequantize_last(self, node: ir.Node) -> bool:
        """Op(DQ(q)) becomes DQ(Op(q))."""
        if (source := self._source(node)) is None:
            return False
        dequantizer, integers, scale = source
        # An unpool fills with the integer 0. Below another zero point, Clip can raise that to it.
        needs_clip = node.op_type == "IndexedUnpool" and scale.zero_point != 0
        if needs_clip and not (scale.zero_point > 0 and integers in self._not_negative):
            return False
        result = node.outputs[0]
        last = dataflow.insert_after(self._model, result, _DQ)
        last.resize_inputs(3)
        for i, operand in enumerate(scale.operands(Builder(self._model, last)), 1):
            last.replace_input_with(i, operand)
        node.replace_input_with(0, integers)
        integers.type = ir.TensorType(ir.DataType.from_numpy(scale.integer_type))
        result.type = ir.TensorType(integers.type.dtype)
        if needs_clip:
            last.replace_input_with(0, self._clip(last, result, scale))
        elif integers in self._not_negative:
            self._not_negative.add(result)
        self._release(dequantizer)
        remove_dead([dequantizer])
        return True

    def _clip(self, before: ir.Node, integers: ir.Value, scale: _Scale) -> ir.Value:
        least = np.array(scale.zero_point, scale.integer_type)
        result = Builder(self._model, before).op("Clip", integers, least)
        self._not_negative.add(result)
        return result

    def _move_relu(self, relu: ir.Node) -> bool:
        """Take a ReLU out from behind a DQ node, where it would bring the data back to floats.

        The CPU provider gets DQ(Clip(q)). TensorRT and CUDA get DQ(Q(Relu(x))), which they fuse.
        """
        if (source := self._source(relu)) is None:
            return False
        dequantizer, integers, scale = source
        builder, quantizer = Builder(self._model, relu), integers.producer()
        if self._provider == "cpu" and builder.opset >= _INTEGER_CLIP_OPSET:
            integers = self._clip(relu, integers, scale)
        elif quantizer is not None and self._scale(quantizer, _Q) == scale:
            integers = builder.op(
                _Q, builder.op("Relu", quantizer.inputs[0]), *quantizer.inputs[1:]
            )
        else:
            return False
        replace_value(relu.outputs[0], builder.op(_DQ, integers, *dequantizer.inputs[1:]))
        self._release(dequantizer)
        remove_dead([relu, dequantizer])
        return True
