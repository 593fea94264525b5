"""Write the graph as it is optimised for one provider, for use outside Python."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unpool.errors import UnpoolError, quoted

if TYPE_CHECKING:
    from unpool.io.atomic import PathLike
    from unpool.io.model_files import ModelSource

PROVIDERS = ("cpu", "cuda", "tensorrt")


def optimize(source: ModelSource, destination: PathLike, *, provider: str) -> dict[str, Any]:
    """Write the graph that `session` or `build_engine` would run, for use outside Python.

    Args:
        source: A path, bytes, a `ModelProto` or an onnx-ir model, from `export` or `convert`.
        destination: The file to write. It may be `source`.
        provider: "cpu", "cuda" or "tensorrt".

    Returns:
        The provider options to run the file with.

    Raises:
        UnpoolError: There is no such provider, or a file cannot be read or written.
    """
    return _optimize(source, destination, provider)[0]


def _optimize(
    source: ModelSource, destination: PathLike, provider: str
) -> tuple[dict[str, Any], Path | None]:
    from unpool.io import model_files
    from unpool.ort import passes, providers
    from unpool.trt.preparation import prepare

    if provider not in PROVIDERS:
        raise UnpoolError(f"provider must be one of {', '.join(PROVIDERS)}, not {provider!r}")
    model = model_files.load(source)
    options: dict[str, Any] = {}
    if provider == "tensorrt":
        prepare(model)
    else:
        passes.rewrite_for(model, providers.PROVIDERS[provider], options)
    return options, model_files.save(model, destination)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a file from `export` or `convert`")
    parser.add_argument("-o", "--output", required=True, help="the file to write")
    parser.add_argument("--provider", required=True, help="cpu, cuda or tensorrt")


def run(args: argparse.Namespace) -> int:
    options, data_file = _optimize(args.model, args.output, args.provider)
    print(f"wrote {quoted(args.output)}" + (f" and {quoted(data_file)}" if data_file else ""))
    for name, value in options.items():
        print(f"run it with the provider option {name}={value}")
    return 0
