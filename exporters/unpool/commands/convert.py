"""Replace the pooling, unpooling, upsampling and padding in an .onnx file."""

import argparse
import shlex
from pathlib import Path

from unpool.errors import printable
from unpool.passes.report import TARGETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="IN", help="the .onnx file to read")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="OUT",
        help="the file to write, which may be IN; by default NAME.unpool.onnx or "
        "NAME.portable.onnx beside IN",
    )
    parser.add_argument(
        "--target",
        choices=TARGETS,
        default=TARGETS[0],
        help="portable writes only standard operators, which need nothing of unpool to run",
    )
    parser.add_argument(
        "--ops",
        nargs="+",
        metavar="FAMILY",
        help="the families to replace, such as max_pool or reflection_pad; by default all",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    from unpool.passes.convert import convert

    mark = "unpool" if args.target == TARGETS[0] else args.target
    output = args.output or args.source.parent / f"{args.source.stem}.{mark}.onnx"
    ops = args.ops and [name for names in args.ops for name in names.split(",")]
    report = convert(args.source, output, target=args.target, ops=ops)
    if args.json:
        print(report.to_json())
    else:
        print(f"{report}\nwrote {printable(shlex.quote(str(output)))}")
    return 0
