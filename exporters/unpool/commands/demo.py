"""Export two networks, check them against PyTorch, build their engines and time them."""

import argparse
import tempfile
from pathlib import Path
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--small", action="store_true", help="narrow networks, for a quick look")


def _show(model: Any, x: Any, device: str, folder: Path) -> bool:
    from unpool import trt
    from unpool.bench import networks, timing
    from unpool.ort import session as runtime
    from unpool.parity import verify

    stock, ours = networks.export_both(model.eval(), x, folder)
    result = verify(model, ours, x, providers=[runtime.PROVIDERS[device]])
    print(result)

    if lack := trt.status().cannot_build:
        print(f"No engine: {lack}")
    else:
        trt.build_engine(ours, engine := folder / "model.engine")
        print(f"Built a TensorRT engine of {engine.stat().st_size / 1e6:.1f} MB")

    times = timing.wall_times(networks.session_calls(stock, ours, x, device))
    after = times.pop("unpool")
    before = min(times.values())
    print(f"Stock {before / 1e3:.2f} ms, unpool {after / 1e3:.2f} ms: {before / after:.2f}x")
    return bool(result)


def run(args: argparse.Namespace) -> int:
    from unpool.errors import import_optional
    from unpool.ort import session as runtime

    torch = import_optional("torch", "torch")
    from unpool.models import SegNet, StyleDecoder

    device = runtime.best_device()
    if lack := runtime.cuda_unavailable_reason():
        print(f"Running on the CPU: {lack}")
    torch.manual_seed(0)
    batch, shrink = (4, 1) if device == "cuda" and not args.small else (1, 2)
    width = 32 if args.small else 512
    networks = {
        "SegNet": (
            SegNet((8, 16), (1, 1)) if args.small else SegNet(),
            (3, 360 // shrink, 480 // shrink),
        ),
        "Reflection-padded generator": (StyleDecoder(width), (width, 64 // shrink, 64 // shrink)),
    }
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        for name, (model, shape) in networks.items():
            x = torch.randn(batch, *shape)
            print(
                f"\n== {name}, float32, {'x'.join(map(str, x.shape))}, on {device} ==", flush=True
            )
            passed &= _show(model, x, device, Path(folder, name))
    return 0 if passed else 1
