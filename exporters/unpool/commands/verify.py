"""Compare an .onnx file or an engine with a reference .onnx file."""

import argparse

from unpool.commands.engine_options import parse_shapes
from unpool.passes.report import PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reference", help="the .onnx file that is taken to be right")
    parser.add_argument("model", help="the .onnx file, or the .engine, .plan or .trt, to check")
    parser.add_argument("--inputs", metavar="FILE", help="a .npy, or a .npz by input name")
    parser.add_argument(
        "--provider",
        action="append",
        help="cpu, cuda or an ONNX Runtime provider; may be repeated (default: all that can run)",
    )
    parser.add_argument(
        "--sizes", type=int, default=3, help="how many sizes of a dynamic model (default: 3)"
    )
    parser.add_argument(
        "--shapes",
        action="append",
        metavar="SPEC",
        help="check at these shapes, such as x:1x3x64x64,mask:1x64x64; may be repeated",
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random inputs")
    parser.add_argument(
        "--tolerance", type=float, help="a relative tolerance, in place of the measured rounding"
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="the precision that an engine was built with",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    from unpool.io.feeds import read_arrays
    from unpool.parity import verify

    result = verify(
        args.reference,
        args.model,
        read_arrays(args.inputs) if args.inputs else None,
        providers=args.provider,
        sizes=args.sizes,
        shapes=[parse_shapes("shapes", text) for text in args.shapes or ()],
        seed=args.seed,
        tolerance=args.tolerance,
        precision=args.precision,
    )
    print(result.to_json() if args.json else result)
    return 0 if result else 1
