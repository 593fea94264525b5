"""Trains a small SegNet twice in PyTorch's deterministic mode, and compares the weights.

Without `unpool.accelerate`, that mode refuses the network's unpools.
"""

import os

import torch
from torch.nn import functional

import unpool
from unpool.models import SegNet

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which that mode needs on a GPU
device = "cuda" if torch.cuda.is_available() else "cpu"


def train(steps: int = 30) -> tuple[torch.nn.Module, list[float]]:
    """Teach the network to find the bright regions of random, blocky pictures."""
    torch.manual_seed(0)
    model = unpool.accelerate(SegNet(widths=(8, 16), depths=(1, 1), classes=1).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    losses = []
    for _ in range(steps):
        pictures = functional.interpolate(torch.rand(4, 3, 4, 4, device=device), scale_factor=8)
        bright = (pictures.mean(1, keepdim=True) > 0.5).float()
        loss = functional.binary_cross_entropy_with_logits(model(pictures), bright)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


torch.use_deterministic_algorithms(True)
try:
    (first, losses), (second, _) = train(), train()
finally:
    torch.use_deterministic_algorithms(False)
same = all(map(torch.equal, first.parameters(), second.parameters()))
print(f"on the {device}, the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")
print("both runs ended with the same weights" if same else "the two runs differ")
