"""Time the operators, or whole models, beside their peers."""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from unpool.errors import UnpoolError, import_optional

_PEERS = ["onnxruntime", "pytorch", "torch.compile"]
_LAYOUTS = ["channels_first", "channels_last"]
# The element type, the batch, and whether the spatial sizes are dynamic.
_SETTINGS = ["float16-8", "float16-1", "float32-8", "float16-8-dynamic", "float32-1"]
_PORTABLE_SETTINGS = ["float32-1-dynamic", "float16-1", "float32-8", "float16-8-dynamic"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite",
        nargs="?",
        default="operators",
        choices=["operators", "fused", "models", "portable", "sweep", "training"],
        help="fixed operator calls (default), fused passes, whole models, portable files, "
        "random calls, or training with unpool.accelerate",
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: the best present")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the rows with this in their name"
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=_PEERS,
        help="default: onnxruntime, and for models on a GPU torch.compile, else pytorch",
    )
    parser.add_argument("--layouts", nargs="+", choices=_LAYOUTS, default=_LAYOUTS[:1])
    parser.add_argument(
        "--settings",
        nargs="+",
        choices=sorted({*_SETTINGS, *_PORTABLE_SETTINGS}),
        help="of the models or portable files (default: four on a GPU, batch 1 on the CPU)",
    )
    parser.add_argument(
        "--jobs", type=int, default=4, help="how many models are prepared at once (default: 4)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--count", type=int, default=200, help="of the sweep's calls")
    parser.add_argument("--json", metavar="FILE", help="also write the measurements here")


def _selected(rows: Sequence[Any], only: str) -> list[Any]:
    """The rows, each a workload or a run with more behind it, whose names hold this text."""
    if found := [row for row in rows if only in getattr(row[0], "name", row[0])]:
        return found
    raise UnpoolError(f"no row has {only!r} in its name")


def _setting(text: str) -> Any:
    from unpool.bench.networks import Setting

    dtype, batch, *dynamic = text.split("-")
    return Setting(int(batch), dtype, bool(dynamic))


def _time_portable(args: argparse.Namespace, device: str) -> Sequence[Any]:
    from unpool.bench import portable, tables

    texts = args.settings or _PORTABLE_SETTINGS[: None if device == "cuda" else 2]
    rows = _selected([*portable.ALL_NETWORKS.items(), *portable.POOLS.items()], args.only)
    return tables.print_portable(
        times for name, _ in rows for times in portable.measure(name, map(_setting, texts), device)
    )


def _time_models(args: argparse.Namespace, device: str) -> Sequence[Any]:
    from unpool.bench import engines, networks, tables

    cuda, runs = device == "cuda", []
    for setting in map(_setting, args.settings or (_SETTINGS[:-1] if cuda else _SETTINGS[-1:])):
        runs += [networks.Run(name, *each, setting) for name, each in networks.NETWORKS.items()]
    peers = ["onnxruntime", *["torch.compile"] * cuda] if args.peers is None else args.peers
    reason = engines.unavailable_reason() if cuda else None
    if reason:
        print(f"TensorRT is not timed: {reason}\n")
    times = networks.measure(_selected(runs, args.only), device, peers, max(args.jobs, 1))
    return tables.print_models(times, [*peers, *(engines.VARIANTS if cuda and not reason else ())])


def _time_operators(args: argparse.Namespace, device: str, rate: float) -> Sequence[Any]:
    from unpool.bench import fused, operators, suites, tables

    cuda, peers = device == "cuda", _PEERS[:2] if args.peers is None else args.peers
    rows: Sequence[Any] = list(suites.gpu_rows() if cuda else suites.cpu_rows())
    if args.suite == "sweep":
        rows = list(suites.random_rows(args.seed, args.count, cuda))
    elif args.suite == "fused":
        rows = [
            (each, dtype) for each in fused.WORKLOADS for dtype in ["float16"] * cuda + ["float32"]
        ]
    measure: Any = fused.measure if args.suite == "fused" else operators.measure
    rows = _selected(rows, args.only)
    times = (measure(*row, layout, device, peers) for layout in args.layouts for row in rows)
    results = tables.print_table(times, peers, rate)
    tables.print_means(results, peers, rate)
    return results


def _time_training(args: argparse.Namespace, device: str, rate: float) -> Sequence[Any]:
    from unpool.bench import tables, training

    rows = _selected([*training.ROWS, *training.STEP_BATCHES.items()], args.only)
    calls, results, peers = [row for row in rows if row in training.ROWS], [], training.PEERS
    if calls:
        print("The forward and the backward pass together:\n")
        results += tables.print_table(
            (training.measure_call(c, device) for c in calls), peers, rate
        )
        tables.print_means(results, peers, rate)
        print("\nThe host's time for one forward call:\n")
        results += tables.print_times(
            (training.measure_host_time(c, device) for c in calls), training.HOST_PEERS
        )
    if networks := [row[0] for row in rows if row not in calls]:
        print("\nOne training step:\n")
        results += tables.print_times((training.measure_step(n, device) for n in networks), peers)
    return results


def run(args: argparse.Namespace) -> int:
    torch = import_optional("torch", "torch")
    from unpool import native
    from unpool.bench import timing
    from unpool.io.atomic import atomic_path
    from unpool.ort.session import best_device, cuda_unavailable_reason

    device = args.device or best_device()
    if device == "cuda" and (reason := cuda_unavailable_reason()):
        raise UnpoolError(reason)
    if device == "cuda" and not torch.cuda.is_available():
        raise UnpoolError("timing on the GPU needs a CUDA build of PyTorch; or use --device cpu")
    rate = timing.copy_rate(device)
    hardware = (
        native.cuda_device() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    )
    ort = import_optional("onnxruntime", "cpu")
    versions = f"ONNX Runtime {ort.__version__}, PyTorch {torch.__version__}"
    print(f"{hardware}; {versions}; copy rate {rate / 1e3:.0f} GB/s; times in microseconds\n")
    if args.suite == "models":
        results = _time_models(args, device)
    elif args.suite == "portable":
        results = _time_portable(args, device)
    elif args.suite == "training":
        results = _time_training(args, device, rate)
    else:
        results = _time_operators(args, device, rate)
    if args.json:
        record = {"hardware": hardware, "versions": versions, "copy_rate": rate}
        with atomic_path(args.json) as path:
            path.write_text(json.dumps(record | {"rows": list(map(dataclasses.asdict, results))}))
    return 0
