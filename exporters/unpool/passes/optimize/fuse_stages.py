"""Doing all the work between two convolutions in one pass over memory.

    before:  Conv with bias -> InstanceNormalization -> Relu -> Add -> ReflectionPad -> Conv
    after:   Conv -> NormCoefficients, FusedRemap -> Conv

The pass walks the graph, and keeps each result as a `Chain` for as long as the next node can be
added to it. Only then is the chain written into the graph. A chain that is a single stage costs
nothing to compute again, so several readers can each take a copy of it.
"""

from collections.abc import Collection
from typing import Any

import onnx_ir as ir

from unpool.graph.builder import Builder, import_domain, remove_dead, replace_value
from unpool.graph.nodes import UnpoolNode, is_ours, is_standard
from unpool.graph.shapes import ShapeAnalysis, annotation, is_static
from unpool.passes.base import Pass
from unpool.passes.optimize import steps
from unpool.passes.optimize.chains import Chain, Stage
from unpool.passes.optimize.edits import (
    CONVOLUTIONS,
    NORMS,
    image_channels,
    near_convolutions,
    readers,
)
from unpool.passes.optimize.steps import Step
from unpool.passes.optimize.writing import ChainWriter

# On the CPU a chain begins only at these. Each makes a pass of its own there, or a slow one.
_CPU_BEGINNINGS = (*NORMS, "PRelu", "Elu", "FusedRemap")
# These are no steps, but can do one stage on what they read.
_STAGE_READERS = ("IndexedMaxPool", "ChannelMeans")


class FuseStages(Pass):
    """Fuse biases, norms, activations, residuals and concatenations with our operators.

    Args:
        for_cpu: Begin chains only at instance and group norms, PReLU, ELU and reshaped
            convolutions. This is for the CPU provider, which fuses the rest into convolutions.
        unpools: Whether unpools are fused too, which pays only in channels-last layout.
    """

    keeps_analysis = True

    def __init__(self, *, for_cpu: bool = False, unpools: bool = True) -> None:
        super().__init__()
        self.for_cpu, self.unpools = for_cpu, unpools

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        if self.for_cpu and not any(n.op_type in _CPU_BEGINNINGS for n in model.graph):
            return 0
        region = near_convolutions(model.graph)
        if not self.unpools:
            region = {node for node in region if not is_ours(node, "IndexedUnpool")}
        walk = _Walk(model, shapes, region, self.for_cpu)
        walk.run()
        if walk.changes:
            import_domain(model)
        return walk.changes


class _Walk:
    def __init__(
        self,
        model: ir.Model,
        shapes: ShapeAnalysis,
        region: Collection[ir.Node],
        for_cpu: bool,
    ) -> None:
        self.model, self.shapes, self.region = model, shapes, region
        self.for_cpu = for_cpu
        self.writer, self.changes = ChainWriter(), 0
        self.chains: dict[ir.Value, Chain] = {}
        self.steps: dict[ir.Node, Step] = {}
        self.inner: set[ir.Node] = set()  # the later nodes of steps that have several
        self.replaced: list[ir.Node] = []

    def run(self) -> None:
        nodes = list(self.model.graph)
        for node in nodes:
            if (
                node in self.region
                and node not in self.inner
                and (step := steps.match(self.shapes, node))
            ):
                self.steps[node] = step
                self.inner.update(step.later_nodes)
        for node in nodes:
            if node in self.inner:
                continue
            if (step := self.steps.get(node)) and self._takes(node, step):
                self._extend(node, step)
            elif is_standard(node, "Shape") and self._is_pending(node.inputs[0]):
                self._compute_shape(node)
            elif not self._fuse_reader(node):
                for value in node.inputs:
                    self._write(node, value)
                if is_standard(node, *CONVOLUTIONS) and not self.for_cpu:
                    self._split_bias(node)
        remove_dead(self.replaced)

    def _is_pending(self, value: ir.Value | None) -> bool:
        return value in self.chains and not self.chains[value].is_source

    def _takes(self, node: ir.Node, step: Step) -> bool:
        if not self.for_cpu or step.is_norm:
            return True
        if step.is_gate:  # The provider's blocked layout has no form of it.
            return False
        is_float = self.shapes[step.output].dtype is ir.DataType.FLOAT
        return (is_float and node.op_type in _CPU_BEGINNINGS) or any(
            map(self._is_pending, step.inputs)
        )

    def _source(self, value: ir.Value) -> Chain:
        rank, channels = self.shapes[value].rank or 0, image_channels(self.shapes, value)
        assert channels is not None
        return Chain(value, rank - 2, channels)

    def _chain(self, value: ir.Value) -> Chain:
        return self.chains.get(value) or self._source(value)

    def _extend(self, node: ir.Node, step: Step) -> None:
        if (chain := step.extend(*map(self._chain, step.inputs))) is None:
            for value in self._in_the_way(step):
                self._write(node, value)
            chain = step.extend(*map(self._chain, step.inputs))
            assert chain is not None
        self.replaced += [node, *step.later_nodes]
        self._define(node, step.output, chain)

    def _in_the_way(self, step: Step) -> list[ir.Value]:
        """Return the inputs to write out so that a step fits. Those with more work stay pending."""
        pending = filter(self._is_pending, dict.fromkeys(step.inputs))
        written = sorted(pending, key=lambda value: not self._chain(value).is_one_stage)
        for value in written[::-1]:
            rest = [other for other in written if other is not value]
            if step.extend(
                *(self._source(v) if v in rest else self._chain(v) for v in step.inputs)
            ):
                written = rest
        return written

    def _define(self, node: ir.Node, value: ir.Value, chain: Chain) -> None:
        self.chains[value] = chain
        outside = value.is_graph_output() or any(n.graph is not node.graph for n, _ in value.uses())
        others = [reader for reader in readers(value) if reader not in self.inner]
        can_be_copied = chain.is_one_stage and all(map(self._takes_copy, others))
        if outside or (len(others) > 1 and not can_be_copied):
            self._write(node, value)

    def _takes_copy(self, reader: ir.Node) -> bool:
        """A residual sum needs one side stored, and so does any node that is no step."""
        step = self.steps.get(reader)
        is_sum = step is not None and reader.op_type == "Add" and len(step.inputs) > 1
        return (step is not None and not is_sum) or is_ours(reader, *_STAGE_READERS)

    def _write(self, before: ir.Node, value: Any) -> None:
        """Put a value's chain into the graph, for all its readers."""
        if not self._is_pending(value):
            return
        new = self.writer.write(Builder(self.model, before), self.chains[value])
        self._replace(value, new)
        self.chains[value] = self.chains[new] = self._source(new)

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        info = self.shapes[old]
        self.shapes.inherit(new, old)
        if info.dtype is not None:
            new.dtype = info.dtype
        new.shape = annotation(info.shape)
        replace_value(old, new)
        self.changes += 1

    def _split_bias(self, node: Any) -> None:
        """Start a chain with the bias, for which the CUDA provider makes a pass of its own."""
        y, channels = node.outputs[0], image_channels(self.shapes, node.outputs[0])
        if (
            len(node.inputs) < 3
            or not channels
            or any(n.op_type == "QuantizeLinear" for n in readers(y))
        ):
            return
        if (bias := steps.finite_constant(self.shapes, node.inputs[2], channels)) is None:
            return
        plain = ir.node(node.op_type, node.inputs[:2], node.attributes, name=node.name)
        node.name = None
        raw = Builder(self.model, node).insert(plain).outputs[0]
        self.shapes.inherit(raw, y)
        raw.dtype, raw.shape = self.shapes[y].dtype, annotation(self.shapes[y].shape)  # type: ignore[assignment]
        self.replaced.append(node)
        self._define(node, y, Chain(raw, len(raw.shape or ()) - 2, channels, pre=Stage(shift=bias)))

    def _fuse_reader(self, node: ir.Node) -> bool:
        """Let a pool or a mean do the pending chain that it reads, if it can."""
        if not is_ours(node, *_STAGE_READERS):
            return False
        view = steps.channels_first_view(self.shapes, node)
        if view is None or len(view.inputs) > 1 or not self._is_pending(view.x):
            return False
        fuse = self._fuse_pool if node.op_type == "IndexedMaxPool" else self._fuse_means
        return fuse(node, view)

    def _fuse_pool(self, node: ir.Node, pool: UnpoolNode) -> bool:
        chain, build = self.chains[pool.x], Builder(self.model, node)
        if not chain.is_one_stage or chain.is_cropped:
            return False
        coefficients = self.writer.coefficients(build, chain.pre, chain.channels)
        attributes = pool.attributes | {"activation": chain.pre.activation}
        new = build.ours("FusedMaxPool", [chain.source, coefficients], attributes, node.name)
        for old, value in zip(node.outputs, new.outputs, strict=True):
            self._replace(old, value)
            self.writer.moved[old] = value
        if image_channels(self.shapes, pool.y):
            self.chains[pool.y] = self._source(new.outputs[0])
        self.replaced.append(node)
        return True

    def _fuse_means(self, node: ir.Node, view: UnpoolNode) -> bool:
        chain = self.chains[view.x]
        plain = {"spatial_rank": chain.rank, "channels": chain.channels}
        if view.attributes != plain or not chain.has_plain_means:
            return False
        self._replace(view.y, means := self.writer.means(Builder(self.model, node), chain))
        self.chains[view.y] = self._source(means)
        self.replaced.append(node)
        return True

    def _compute_shape(self, node: Any) -> None:
        """Give a `Shape` node's result without storing the tensor that it asks about."""
        value, build = node.inputs[0], Builder(self.model, node)
        shape = self.shapes[value].shape
        whole = (
            build.constant(shape)
            if is_static(shape)
            else self.writer.shape(build, self.chains[value])
        )
        if whole is None:
            return self._write(node, value)
        start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end")
        new = build.slice(whole, start, end)
        self._replace(node.outputs[0], new)
        self.writer.moved[node.outputs[0]] = new
        self.replaced.append(node)
