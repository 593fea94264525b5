"""Export two networks, check them against PyTorch, build their engines and time them."""

import argparse
import tempfile
from pathlib import Path
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--small", action="store_true", help="narrow networks, for a quick look")


def _show(model: Any, x: Any, device: str, folder: Path) -> bool:
    from unpool import trt
    from unpool.bench import contestants, networks, timing
    from unpool.parity import verify

    stock, ours = networks.export_both(model.eval(), x, folder)
    result = verify(model, ours, x, providers=[device])
    print(result)

    if reason := trt.status().cannot_build:
        print(f"No engine: {reason}")
    else:
        trt.build_engine(ours, engine := folder / "model.engine")
        print(f"Built a TensorRT engine of {engine.stat().st_size / 1e6:.1f} MB")

    if stock_call := contestants.stock_call(stock, x, device):
        calls = {"stock": stock_call, "unpool": contestants.unpool_call(ours, x, device)}
        before, after = timing.wall_times(calls).values()
        print(f"Stock {before / 1e3:.2f} ms, unpool {after / 1e3:.2f} ms: {before / after:.2f}x")
    return bool(result)


def run(args: argparse.Namespace) -> int:
    from unpool.errors import import_optional
    from unpool.ort.session import best_device, cuda_unavailable_reason

    torch = import_optional("torch", "torch")
    from unpool.models import CycleGANGenerator, SegNet

    device = best_device()
    if reason := cuda_unavailable_reason():
        print(f"Running on the CPU: {reason}")
    torch.manual_seed(0)
    batch, shrink = (4, 1) if device == "cuda" and not args.small else (1, 2)
    networks = {
        "SegNet": (SegNet((8, 16), (1, 1)) if args.small else SegNet(), (360, 480)),
        "CycleGAN generator": (
            CycleGANGenerator(8, 1) if args.small else CycleGANGenerator(),
            (256, 256),
        ),
    }
    passed = True
    for name, (model, size) in networks.items():
        x = torch.randn(batch, 3, *(n // shrink for n in size))
        print(f"\n== {name}, float32, {'x'.join(map(str, x.shape))}, on {device} ==", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            passed &= _show(model, x, device, Path(folder))
    return 0 if passed else 1
