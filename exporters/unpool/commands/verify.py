"""Compare an .onnx file or an engine with a reference .onnx file."""

import argparse
import zipfile
from typing import Any

from unpool.errors import UnpoolError, quoted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reference", help="the .onnx file that is taken to be right")
    parser.add_argument("model", help="the .onnx file, or the .engine, .plan or .trt, to check")
    parser.add_argument("--inputs", metavar="FILE", help="a .npy, or a .npz by input name")
    parser.add_argument(
        "--provider",
        action="append",
        help="cpu, cuda or an ONNX Runtime provider; may be repeated (default: all that can run)",
    )
    parser.add_argument("--sizes", type=int, default=3, help="of a dynamic model (default: 3)")
    parser.add_argument("--seed", type=int, default=0, help="of the inputs that are not given")
    parser.add_argument("--tolerance", type=float, help="of outputs that involve arithmetic")


def _read(path: str) -> Any:
    import numpy as np

    try:
        with open(path, "rb") as file:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise UnpoolError(f"cannot read {quoted(path)}: {error.strerror}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UnpoolError(f"{quoted(path)} is not a whole .npy or .npz file of numbers") from error


def run(args: argparse.Namespace) -> int:
    from unpool.parity import verify

    result = verify(
        args.reference,
        args.model,
        _read(args.inputs) if args.inputs else None,
        providers=args.provider,
        sizes=args.sizes,
        seed=args.seed,
        tolerance=args.tolerance,
    )
    print(result)
    return 0 if result else 1
