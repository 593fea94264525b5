"""The options that `convert` and `build` share: a precision, and a check of the result."""

import argparse
from typing import TYPE_CHECKING, Any

from unpool.errors import UnpoolError
from unpool.passes.report import PRECISIONS

if TYPE_CHECKING:
    from unpool.parity import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="the type to compute in; inputs and outputs keep theirs",
    )
    for flag, name in ("--fp16", "float16"), ("--bf16", "bfloat16"), ("--int8", "int8"):
        precision.add_argument(
            flag, dest="precision", action="store_const", const=name, help=f"--precision {name}"
        )
    parser.add_argument(
        "--calibration",
        metavar="FILE",
        help="typical inputs, stacked along the first axis: a .npy, or a .npz by input name",
    )
    parser.add_argument(
        "--verify", action="store_true", help="check the result against the original first"
    )
    parser.add_argument(
        "--inputs",
        metavar="FILE",
        help="the inputs for --verify (default: the first calibration batch, or random ones)",
    )


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `convert` or `build_engine`, or raise UnpoolError."""
    from unpool.passes.precision import check_precision

    if args.inputs and not args.verify:
        raise UnpoolError("--inputs is used only by --verify")
    check_precision(args.precision, args.calibration)
    return {"precision": args.precision, "calibration": args.calibration}


def verify(args: argparse.Namespace, original: Any, model: Any, **options: Any) -> "Result":
    """Check `model`, an ONNX model or an engine, against the file that it was made from."""
    from unpool import parity
    from unpool.io import feeds, model_files
    from unpool.passes.precision.ranges import calibration_feeds

    inputs = feeds.read_arrays(args.inputs) if args.inputs else None
    if inputs is None and args.calibration:
        inputs = calibration_feeds(model_files.load(original).graph, args.calibration)[0]
    return parity.verify(original, model, inputs, **options)


def advice_on_mismatch(args: argparse.Namespace) -> str:
    """Return what to try when the converted model does not agree with the original."""
    if args.precision == "float16" and not args.calibration:
        return "if a value overflows, give --calibration with typical inputs, or try --bf16"
    if args.precision == "int8":
        return "the calibration inputs must cover the range of those that are checked"
    return "leave out --verify to write it all the same"
