"""A SegNet saliency map from ONNX Runtime: the exported graph holds the backward pass too.

Usage: saliency.py [PICTURE]. Saves the input and its map in saliency.png.
"""

import sys

import numpy as np
import pictures
import torch
from torch import nn

import unpool
from unpool.models import SegNet


class Saliency(nn.Module):
    """How much each input value moves the score of one class, summed over the picture."""

    def __init__(self, network: nn.Module, label: int) -> None:
        super().__init__()
        self.network, self.label = network, label

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad():
            image = image.detach().requires_grad_()
            score = self.network(image)[:, self.label].sum()
            return torch.autograd.grad(score, image)[0]


torch.manual_seed(0)
model = Saliency(SegNet(widths=(8, 16), depths=(2, 2)), label=3).eval()  # load your weights here
image = pictures.load(sys.argv[1] if len(sys.argv) > 1 else None)
print(unpool.export(model, (torch.from_numpy(image),), "saliency.onnx"))

session = unpool.session("saliency.onnx", ["CPUExecutionProvider"])
(gradient,) = session.run(None, {"image": image})
expected = model(torch.from_numpy(image)).numpy()
error = np.abs(gradient - expected).max() / np.abs(expected).max()
print(f"largest difference from autograd, relative to its largest value: {error:.1e}")

strength = np.abs(gradient).max(axis=1, keepdims=True)
pictures.save("saliency.png", image, strength / strength.max())
