"""Convert an .onnx file that was made without unpool, and check it against the original.

Usage: convert_existing.py [MODEL.onnx]. Only making the sample file needs PyTorch.
"""

import sys

import unpool


def stock_export(path: str) -> str:
    import torch

    from unpool.models import SegNet

    torch.manual_seed(0)
    model = SegNet(widths=(8, 16), depths=(1, 1)).eval()
    torch.onnx.export(model, (torch.rand(1, 3, 48, 64),), path, verbose=False)
    return path


source = sys.argv[1] if len(sys.argv) > 1 else stock_export("stock.onnx")
print(unpool.convert(source, "converted.onnx"))

result = unpool.verify(source, "converted.onnx")
print(result)
if not result:
    raise SystemExit(1)
