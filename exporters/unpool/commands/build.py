"""Build a TensorRT engine from an .onnx file."""

import argparse
import re
from pathlib import Path

from unpool.errors import UnpoolError, quoted

_BOUNDS = ("minShapes", "optShapes", "maxShapes")
# As in trtexec, single quotes protect a name that holds a colon or a comma.
_ENTRY = re.compile(r"(?:'([^']+)'|([^,]+)):(\d{1,18}(?:x\d{1,18})*)(?:,|\Z)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the .onnx file; converted first if TensorRT refuses it")
    parser.add_argument("-o", "--output", help="the engine to write (default: MODEL.engine)")
    for flag, size in zip(_BOUNDS, ("smallest", "usual", "largest"), strict=True):
        parser.add_argument(
            f"--{flag}", metavar="SPEC", help=f"the {size} shapes, such as x:1x3x64x64,mask:1x64x64"
        )
    parser.add_argument("--shapes", metavar="SPEC", help="the shapes of inputs that have no range")
    parser.add_argument(
        "--embed-plugins", action="store_true", help="put the C++ plugin library into the engine"
    )


def _parse(flag: str, text: str | None) -> dict[str, list[int]]:
    shapes, position = {}, 0
    while text and position < len(text):
        if not (entry := _ENTRY.match(text, position)):
            raise UnpoolError(f"--{flag} takes NAME:1x3x64x64[,NAME:...], not {text!r}")
        shapes[entry[1] or entry[2]] = [int(n) for n in entry[3].split("x")]
        position = entry.end()
    return shapes


def shape_ranges(args: argparse.Namespace) -> dict[str, list[list[int]]]:
    """As in trtexec, an input has all three bounds, or one shape from --optShapes or --shapes."""
    least, usual, most = (_parse(flag, getattr(args, flag)) for flag in _BOUNDS)
    ranges = {name: [shape] * 3 for name, shape in (_parse("shapes", args.shapes) | usual).items()}
    for name in least | most:
        if not all(name in bound for bound in (least, usual, most)):
            raise UnpoolError(f"{name!r} needs all of --minShapes, --optShapes and --maxShapes")
        ranges[name] = [least[name], usual[name], most[name]]
    return ranges


def run(args: argparse.Namespace) -> int:
    from unpool.trt import build_engine

    output = args.output or f"{args.model.removesuffix('.onnx')}.engine"
    build_engine(args.model, output, shape_ranges(args), embed_plugins=args.embed_plugins)
    print(f"wrote {quoted(output)} ({Path(output).stat().st_size / 1e6:.2f} MB)")
    return 0
