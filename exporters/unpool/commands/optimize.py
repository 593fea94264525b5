"""Write the graph as it is rewritten for one provider, for use outside Python."""

import argparse
from typing import Any

from unpool.io.atomic import PathLike


def optimize(source: PathLike, destination: PathLike, *, provider: str) -> dict[str, Any]:
    """Write the graph that `session` or `build_engine` would run, for use outside Python.

    `provider` is "cpu", "cuda" or "tensorrt". Gives the provider options to run the file with.
    """
    from unpool.io import model_files
    from unpool.passes.optimize import rewrite, wants_nhwc

    model = model_files.load(source)
    rewrite(model, provider)
    model_files.save(model, destination)
    return {"prefer_nhwc": 1} if wants_nhwc(model) else {}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a file from `export` or `convert`")
    parser.add_argument("-o", "--output", required=True)
    parser.add_argument("--provider", required=True, help="cpu, cuda or tensorrt")


def run(args: argparse.Namespace) -> int:
    from unpool.errors import quoted

    options = optimize(args.model, args.output, provider=args.provider)
    print(f"wrote {quoted(args.output)}")
    for name, value in options.items():
        print(f"run it with the provider option {name}={value}")
    return 0
