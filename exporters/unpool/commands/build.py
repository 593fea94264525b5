"""Build a TensorRT engine from an .onnx file."""

import argparse
import shlex
from typing import TYPE_CHECKING, Any

from unpool.commands import engine_options, precision_options
from unpool.errors import UnpoolError, printable, quoted

if TYPE_CHECKING:
    import onnx_ir as ir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the .onnx file; converted first if TensorRT refuses it")
    parser.add_argument("-o", "--output", help="the engine to write (default: MODEL.engine)")
    precision_options.add_arguments(parser)
    engine_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from unpool.trt import build_engine

    output = args.output or f"{args.model.removesuffix('.onnx')}.engine"
    options = engine_options.keywords(args) | precision_options.keywords(args)
    if args.verify:
        options["before_build"] = lambda model: _verify_model(args, model, options["shapes"])
    print(build_engine(args.model, output, **options))
    if args.verify:
        _verify_engine(args, output)
    return 0


def _verify_model(args: argparse.Namespace, model: "ir.Model", profiles: list[Any]) -> None:
    """Check at each profile's optimum and minimum. The maximum may take long on a CPU."""
    shapes = [{name: each[i] for name, each in p.items()} for p in profiles for i in (1, 0)]
    print("Checking the model against the original, in ONNX Runtime:", flush=True)
    print(result := precision_options.verify(args, args.model, model, shapes=shapes), flush=True)
    if not (result or result.original_at_fault):
        advice = precision_options.advice_on_mismatch(args)
        raise UnpoolError(f"the model differs from the original, so no engine was built; {advice}")


def _verify_engine(args: argparse.Namespace, path: str) -> None:
    from unpool import trt

    if reason := trt.status().cannot_run:
        command = ["unpool", "verify", args.model, path]
        command += ["--precision", args.precision] if args.precision else []
        print(f"The engine itself was not checked, since none can run here: {reason}")
        print(f"Check it where it will run: {printable(shlex.join(command))}")
        return
    print("Checking the engine against the original:", flush=True)
    engine = trt.Engine(path, allow_host_code=args.embed_plugins)
    print(result := precision_options.verify(args, args.model, engine, precision=args.precision))
    if not (result or result.original_at_fault):
        raise UnpoolError(f"{quoted(path)} was written, but it differs from the original")
