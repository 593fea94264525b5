"""The options of `unpool build` that set up TensorRT's builder. Their names follow trtexec's."""

import argparse
import re
from typing import Any

from unpool.errors import UnpoolError

_BOUNDS = ("minShapes", "optShapes", "maxShapes")
# As in trtexec, single quotes protect a name that holds a colon or a comma.
_ENTRY = re.compile(r"(?:'([^']+)'|([^,]+)):(\d{1,18}(?:x\d{1,18})*)(?:,|\Z)")


class _InOrder(argparse.Action):
    """Keeps the shape flags in the order given, since --profile applies to those after it."""

    def __call__(self, _: object, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        args.shape_flags = [*args.shape_flags, (self.dest, value)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(shape_flags=[])
    for flag, size in zip(_BOUNDS, ("smallest", "usual", "largest"), strict=True):
        text = f"the {size} shapes, such as x:1x3x64x64,mask:1x64x64"
        parser.add_argument(f"--{flag}", action=_InOrder, metavar="SPEC", help=text)
    parser.add_argument(
        "--shapes", action=_InOrder, metavar="SPEC", help="the shapes of inputs that have no range"
    )
    parser.add_argument(
        "--profile",
        action=_InOrder,
        type=int,
        metavar="N",
        help="the shapes that follow belong to optimization profile N, counted from 0",
    )
    parser.add_argument(
        "--plugins",
        choices=["all", "needed"],
        default="all",
        help="'needed' uses TensorRT's own layer wherever that gives the same result",
    )
    parser.add_argument(
        "--embed-plugins", action="store_true", help="put the C++ plugin library into the engine"
    )
    parser.add_argument(
        "--timingCacheFile", metavar="FILE", help="layer timings to reuse, and to update"
    )
    parser.add_argument(
        "--workspace", type=int, metavar="MIB", help="the most scratch memory for a layer, in MiB"
    )
    parser.add_argument(
        "--builderOptimizationLevel",
        type=int,
        choices=range(6),
        metavar="N",
        help="from 0, the quickest build, to 5 (default: 3)",
    )


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options as keyword arguments of `build_engine`."""
    return {
        "shapes": _profiles(args.shape_flags),
        "plugins": args.plugins,
        "embed_plugins": args.embed_plugins,
        "timing_cache": args.timingCacheFile,
        "workspace": None if args.workspace is None else args.workspace << 20,
        "optimization_level": args.builderOptimizationLevel,
    }


def _profiles(flags: list[tuple[str, Any]]) -> list[dict[str, list[list[int]]]]:
    profiles: dict[int, dict[str, str]] = {}
    number = 0
    for flag, value in flags:
        if flag == "profile":
            number = value
            profiles.setdefault(number, {})
        else:
            profiles.setdefault(number, {})[flag] = value
    if sorted(profiles) != list(range(len(profiles))):
        raise UnpoolError(f"--profile must count from 0 without gaps, not {sorted(profiles)}")
    return [_ranges(profiles[number]) for number in sorted(profiles)]


def _ranges(flags: dict[str, str]) -> dict[str, list[list[int]]]:
    """As in trtexec, an input has all three bounds, or one shape from --optShapes or --shapes."""
    least, usual, most, fixed = (
        parse_shapes(flag, flags.get(flag, "")) for flag in (*_BOUNDS, "shapes")
    )
    ranges = {name: [shape] * 3 for name, shape in (fixed | usual).items()}
    for name in least | most:
        if not all(name in bound for bound in (least, usual, most)):
            raise UnpoolError(f"{name!r} needs all of --minShapes, --optShapes and --maxShapes")
        ranges[name] = [least[name], usual[name], most[name]]
    return ranges


def parse_shapes(flag: str, text: str) -> dict[str, list[int]]:
    """Read the value of an option such as --shapes."""
    shapes, position = {}, 0
    while position < len(text):
        if not (entry := _ENTRY.match(text, position)):
            raise UnpoolError(f"--{flag} takes NAME:1x3x64x64[,NAME:...], not {text!r}")
        shapes[entry[1] or entry[2]] = [int(n) for n in entry[3].split("x")]
        position = entry.end()
    return shapes
