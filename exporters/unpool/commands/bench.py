"""Time the operators, or whole models, beside their peers."""

import argparse

_PEERS = ["onnxruntime", "pytorch", "torch.compile"]
_LAYOUTS = ["channels_first", "channels_last"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite",
        nargs="?",
        default="operators",
        choices=["operators", "models", "sweep"],
        help="fixed operator calls (the default), whole models, or random operator calls",
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: the best present")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the rows with this in their name"
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=_PEERS,
        default=_PEERS[:2],
        help="default: all but torch.compile",
    )
    parser.add_argument("--layouts", nargs="+", choices=_LAYOUTS, default=_LAYOUTS[:1])
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--count", type=int, default=200, help="of the sweep's calls")
    parser.add_argument("--json", metavar="FILE", help="also write the measurements here")


def run(args: argparse.Namespace) -> int:
    import dataclasses
    import json

    from unpool import native
    from unpool.errors import UnpoolError, import_optional
    from unpool.io.atomic import atomic_path
    from unpool.ort import session as runtime

    torch = import_optional("torch", "torch")
    from unpool.bench import networks, operators, suites, tables, timing

    device = args.device or runtime.best_device()
    cuda = device == "cuda"
    if cuda and (lack := runtime.cuda_unavailable_reason()):
        raise UnpoolError(lack)
    if cuda and not torch.cuda.is_available():
        raise UnpoolError("timing on the GPU needs a CUDA build of PyTorch; or use --device cpu")
    if args.suite == "models":
        settings = [(8, "float16"), (1, "float16"), (8, "float32")] if cuda else [(1, "float32")]
        runs = [networks.Run(n, *s) for s in settings for n in networks.NETWORKS if args.only in n]
        rows = []
    else:
        fixed = suites.gpu_rows() if cuda else suites.cpu_rows()
        sweep = suites.random_rows(args.seed, args.count, cuda)
        rows = [r for r in (sweep if args.suite == "sweep" else fixed) if args.only in r[0].name]
        runs = []
    if not runs and not rows:
        raise UnpoolError(f"no row has {args.only!r} in its name")

    rate = timing.copy_rate(device)
    hardware = native.cuda_device() if cuda else f"CPU, {torch.get_num_threads()} threads"
    ort = import_optional("onnxruntime", "cpu")
    versions = f"ONNX Runtime {ort.__version__}, PyTorch {torch.__version__}"
    print(f"{hardware}; {versions}; copy rate {rate / 1e3:.0f} GB/s; times in microseconds\n")
    if runs:
        peers = list(dict.fromkeys(["onnxruntime", *["onnxruntime nhwc"] * cuda, *args.peers]))
        results = tables.print_table(networks.measure(runs, device, args.peers), peers)
    else:
        measurements = (
            operators.measure(workload, dtype, layout, device, args.peers)
            for layout in args.layouts
            for workload, dtype in rows
        )
        results = tables.print_table(measurements, args.peers, rate)
        tables.print_means(results, args.peers, rate)
    if args.json:
        record = {"hardware": hardware, "versions": versions, "copy_rate": rate}
        with atomic_path(args.json) as path:
            path.write_text(json.dumps(record | {"rows": list(map(dataclasses.asdict, results))}))
    return 0
