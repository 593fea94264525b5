"""The base class of our passes, and running a list of them."""

from abc import abstractmethod
from collections.abc import Iterable

import onnx_ir as ir

from unpool.graph.shapes import ShapeAnalysis


class Pass(ir.passes.InPlacePass):
    """An onnx-ir pass that changes a model in place, resting only on proven shapes.

    `SomePass()(model)` runs one alone. `run_passes` runs several, and shares the analysis.
    """

    #: Set this if the pass never changes what an existing value holds, so that the analysis from
    #: before it is still true afterwards.
    keeps_analysis = False

    @abstractmethod
    def rewrite(self, model: ir.Model, shapes: ShapeAnalysis) -> int:
        """Change the model, and return the number of changes."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        return ir.passes.PassResult(model, bool(self.rewrite(model, ShapeAnalysis(model))))


def run_passes(
    model: ir.Model, passes: Iterable[ir.passes.InPlacePass], shapes: ShapeAnalysis | None = None
) -> bool:
    """Run passes in order, and return whether any changed the model.

    Unlike `onnx_ir.passes.Sequential`, this lets an `UnpoolError` through as it is.

    Args:
        model: The model, which is changed in place.
        passes: Ours, or any other in-place passes of onnx-ir.
        shapes: An analysis of the model as it is now, if the caller has one.
    """
    changed = False
    for each in passes:
        if isinstance(each, Pass):
            shapes = shapes or ShapeAnalysis(model)
            modified = bool(each.rewrite(model, shapes))
        else:
            modified = each(model).modified
        if modified and not getattr(each, "keeps_analysis", False):
            shapes = None
        changed |= modified
    return changed
