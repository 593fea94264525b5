"""The list of conversion passes, and running them over a model or a file."""

from collections.abc import Iterable

import onnx_ir as ir

from unpool.graph.builder import import_domain, opset_of
from unpool.io import model_files
from unpool.io.atomic import PathLike
from unpool.io.traversal import all_graphs
from unpool.passes.annotations import DropUnprovenShapes
from unpool.passes.base import run_passes
from unpool.passes.convert import schemas
from unpool.passes.convert.base import Conversion
from unpool.passes.convert.context import Settings
from unpool.passes.convert.functions import AnnotateFunctionCalls
from unpool.passes.convert.global_max_pool import ConvertGlobalMaxPool
from unpool.passes.convert.max_pool import ConvertMaxPool
from unpool.passes.convert.max_unpool import ConvertInvalidUnpool, ConvertMaxUnpool
from unpool.passes.convert.nearest_exact import ConvertNearestExact
from unpool.passes.convert.pad import ConvertCircularConcat, ConvertPad, ConvertSymmetricPad
from unpool.passes.convert.provenance import framework_of
from unpool.passes.convert.resize import ConvertResize
from unpool.passes.convert.scatter import ConvertScatterElements, ConvertScatterND
from unpool.passes.convert.tensorflow_unpool import ConvertTensorFlowUnpool
from unpool.passes.convert.tile import ConvertTile
from unpool.passes.portable import lower
from unpool.passes.precision import apply_precision, check_precision
from unpool.passes.report import Report, check_target, families, record_changed_results

# The passes that can change a size come first, because the later ones rest on sizes. Unpooling
# follows pooling, so that it finds the pool's indices already counting within planes.
CONVERSIONS: tuple[type[Conversion], ...] = (
    ConvertInvalidUnpool,
    ConvertResize,
    ConvertNearestExact,
    ConvertTile,
    ConvertSymmetricPad,
    ConvertPad,
    ConvertCircularConcat,
    ConvertGlobalMaxPool,
    ConvertMaxPool,
    ConvertTensorFlowUnpool,
    ConvertScatterND,
    ConvertScatterElements,
    ConvertMaxUnpool,
)


def convert(
    source: model_files.ModelSource,
    destination: PathLike | None,
    *,
    target: str | None = None,
    ops: str | Iterable[str] | None = None,
    precision: str | None = None,
    calibration: object = None,
) -> Report:
    """Replace the pools, unpools, nearest upsamples and pads of an ONNX model.

    Args:
        source: A path, the bytes of a file, an `onnx.ModelProto` or an onnx-ir model. An object in
            memory is not changed.
        destination: The file to write, which may be `source`. With None nothing is written.
        target: "default" puts in `ai.unpool` operators. "portable" writes only standard operators
            that TensorRT accepts.
        ops: The families to replace, such as "max_pool". By default all.
        precision: "float16", "bfloat16" or "int8" makes a float32 model compute in that type. Its
            inputs and outputs keep their types.
        calibration: Typical inputs, which int8 needs and float16 can use: a .npy or .npz file, an
            array, a tuple or dictionary of arrays, or a list of those.

    Returns:
        What was replaced, what was left and why, and any result that changed on purpose.

    Raises:
        UnpoolError: An option is unknown, or the model cannot be read, converted or written.
    """
    target, ops = check_target(target), families(ops)
    check_precision(precision, calibration)
    model = model_files.load(source)
    report = convert_model(
        model, target=target, ops=ops, precision=precision, calibration=calibration
    )
    if destination is not None:
        report.data_file = model_files.save(model, destination)
    return report


def convert_model(
    model: ir.Model,
    *,
    target: str | None = None,
    ops: str | Iterable[str] | None = None,
    precision: str | None = None,
    calibration: object = None,
    keep_results: bool = False,
) -> Report:
    """Do what `convert` does to an onnx-ir model, in place.

    With `keep_results`, nothing that an exporter wrote wrongly is repaired, and a node stays if its
    replacement might refuse an input that the original takes. Only a NaN in a max pool, on which
    ONNX sets no rule, then follows PyTorch. The model is untouched if nothing is replaced.
    """
    target = check_target(target)
    report = replace_operators(model, ops, keep_results=keep_results, portable=target == "portable")
    if report.replaced:
        run_passes(model, [DropUnprovenShapes()])
    report.notes += apply_precision(model, precision, calibration)
    if target == "portable":
        lower(model, report)
    return report


def replace_operators(
    model: ir.Model, ops: str | Iterable[str] | None, *, keep_results: bool, portable: bool = False
) -> Report:
    """Do the first step of `convert_model`. `DropUnprovenShapes` must follow any replacement."""
    settings = Settings(framework_of(model), families(ops), keep_results, portable)
    present = set()
    for graph in all_graphs(model):
        opset = opset_of(model, graph)
        for node in graph:
            schemas.check(node, opset)
            present.add(node.op_type)
    report = Report()
    left: set[ir.Node] = set()
    passes = [each(settings, report, left) for each in CONVERSIONS if present & set(each.op_types)]
    if run_passes(model, passes):
        run_passes(model, [AnnotateFunctionCalls()])
        import_domain(model)
        record_changed_results(model, report.changed)
    return report
