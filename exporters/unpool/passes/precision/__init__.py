"""Making a float32 model compute in float16, bfloat16 or int8."""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass, RemoveInitializersFromInputsPass

from unpool.errors import UnpoolError
from unpool.graph import dataflow
from unpool.passes.precision.half import cast_to_half
from unpool.passes.precision.int8 import quantize
from unpool.passes.precision.ranges import calibration_feeds, measure_ranges, random_feed
from unpool.passes.report import PRECISIONS


def check_precision(precision: str | None, calibration: Any = None) -> str:
    """Return the precision that the arguments select, or raise UnpoolError if they do not fit."""
    if precision is not None and precision not in PRECISIONS:
        choices = ", ".join(PRECISIONS)
        raise UnpoolError(f"there is no precision {precision!r}; choose from {choices}")
    if precision == "int8" and calibration is None:
        raise UnpoolError(
            "int8 needs typical inputs to choose its scales: give calibration=, or "
            "--calibration with a .npy or .npz file"
        )
    if calibration is not None and precision not in ("float16", "int8"):
        raise UnpoolError("calibration inputs are used only by the precisions float16 and int8")
    return precision or "float32"


def apply_precision(
    model: ir.Model, precision: str | None, calibration: Any = None, *, for_engine: bool = False
) -> list[str]:
    """Change a model in place so that it computes in `precision`. Its inputs and outputs stay.

    Args:
        model: A stock model, or one that holds our nodes and has not been optimised.
        precision: "float16", "bfloat16" or "int8". None and "float32" change nothing.
        calibration: Typical inputs: a .npy or .npz file, an array, a tuple of arrays, a dictionary
            by input name, or a list of any of the last three. int8 needs them for its scales.
            float16 finds from them what would overflow, and otherwise uses random inputs.
        for_engine: Whether only TensorRT will run the result. int8 weights then use all 8 bits.

    Returns:
        Sentences for the report, which say what was done.

    Raises:
        UnpoolError: The arguments do not fit the model, or the model cannot be changed.
    """
    precision = check_precision(precision, calibration)
    if precision == "float32":
        return []
    feeds = None if calibration is None else calibration_feeds(model.graph, calibration)
    dataflow.flatten(model)  # one function may be called with values of different ranges
    # PyTorch writes equal weights once, and reads them through Identity nodes.
    IdentityEliminationPass()(model)
    if model.ir_version < 4:  # until then each weight had to be listed as an input too
        RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    if precision == "bfloat16":  # it has the range of float32
        return cast_to_half(model, ir.DataType.BFLOAT16, {})
    if precision == "int8":
        assert feeds is not None
        return quantize(model, feeds, for_engine)
    try:
        ranges = measure_ranges(model, feeds or [random_feed(model)])
    except UnpoolError as error:
        if feeds:
            raise
        unmeasured = f"no values were measured for overflow, so give calibration inputs: {error}"
        return [*cast_to_half(model, ir.DataType.FLOAT16, {}), unmeasured]
    return cast_to_half(model, ir.DataType.FLOAT16, ranges)
