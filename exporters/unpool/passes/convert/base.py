"""What every conversion pass does: try each candidate node, and report the outcome."""

from abc import abstractmethod
from typing import ClassVar

import onnx_ir as ir

from unpool.errors import UnpoolError
from unpool.graph.builder import opset_of
from unpool.graph.shapes import ShapeAnalysis
from unpool.io.traversal import all_nodes
from unpool.passes.base import Pass
from unpool.passes.convert import schemas
from unpool.passes.convert.context import Context, Settings, require
from unpool.passes.convert.tensorrt_support import tensorrt_accepts
from unpool.passes.report import Changed, Report, family_of

# The nodes that `Report.kept` counts. The others, such as Tile, are mostly no part of a pattern.
_WHOLE_OPERATORS = ("MaxPool", "GlobalMaxPool", "Resize", "Upsample", "Pad")


class Conversion(Pass):
    """A pass that replaces one pattern, which it looks for at each node of `op_types`."""

    family: ClassVar[str]
    op_types: ClassVar[tuple[str, ...]]
    domains: ClassVar[tuple[str, ...]] = ("",)

    def __init__(self, settings: Settings, report: Report, left: set[ir.Node]) -> None:
        """The passes of one conversion share `left`, so that a node is only declined once."""
        self.settings, self.report, self._left = settings, report, left

    @abstractmethod
    def replace(self, context: Context, node: ir.Node) -> ir.Node | None:
        """Replace the pattern at `node`, and return the `ai.unpool` node that was put in.

        Return None if this is not the pattern. Raise `Declined`, before any call of
        `context.replace`, if it looks like the pattern but cannot be replaced.
        """

    def family_at(self, node: ir.Node) -> str | None:
        """Return the family that a node would join, or None if it is no candidate."""
        return self.family

    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        context, report = Context(model, shapes, self.settings), self.report
        replaced, changed = len(report.replaced), len(report.changed)
        nodes = all_nodes(model)
        for node in [n for n in nodes if n.op_type in self.op_types and n.domain in self.domains]:
            family = None if node.graph is None or node in self._left else self.family_at(node)
            if family is not None and family in self.settings.families:
                self._attempt(context, node, family)
        self.keeps_analysis = len(report.changed) == changed
        return len(report.replaced) - replaced

    def _attempt(self, context: Context, node: ir.Node, family: str) -> None:
        name = name_of(node)
        try:
            if node.op_type != "ATen":
                opset = opset_of(context.model, node.graph)
                require(schemas.check(node, opset), f"opset {opset} has no such node")
            if self.settings.portable and tensorrt_accepts(context, node):
                self.report.kept += node.op_type in _WHOLE_OPERATORS
                return
            new = self.replace(context, node)
        except UnpoolError as reason:
            context.undo()
            self._left.add(node)
            self.report.add_left(family, name, str(reason))
            return
        changes = context.commit()
        if new is not None:
            self.report.add_replaced(family, name, new.op_type)
            self.report.changed += [Changed(family, name, reason) for reason in changes]
        for other_name, other in context.also_replaced:
            self.report.add_replaced(family_of(other.op_type), other_name, other.op_type)
        context.also_replaced.clear()


def name_of(node: ir.Node) -> str:
    """Return what the report calls a node."""
    return node.name or next((output.name for output in node.outputs), None) or ""
