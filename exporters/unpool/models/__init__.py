"""PyTorch networks that use the operators, for the demo, the benchmarks and the tests.

They have random weights.
"""

from unpool.models.depth import DepthNet
from unpool.models.generators import (
    CycleGANGenerator,
    MelGANGenerator,
    StyleDecoder,
    VideoDecoder,
    VideoVAEDecoder,
)
from unpool.models.segmentation import ENet, OriginalENet, SegNet, UNet3D

__all__ = [
    "CycleGANGenerator",
    "DepthNet",
    "ENet",
    "MelGANGenerator",
    "OriginalENet",
    "SegNet",
    "StyleDecoder",
    "UNet3D",
    "VideoDecoder",
    "VideoVAEDecoder",
]
