"""A network for depth from one picture."""

from collections.abc import Sequence

from torch import Tensor, cat, nn
from torch.nn import functional


def _normalised(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


def _reflected(before: int, after: int) -> nn.Conv2d:
    return nn.Conv2d(before, after, 3, padding=1, padding_mode="reflect")


class _BasicBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = 1 if before == after else 2
        self.branch = nn.Sequential(
            _normalised(before, after, 3, stride), nn.ReLU(), _normalised(after, after, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else _normalised(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.branch(x) + self.shortcut(x))


class DepthNet(nn.Module):
    """Monodepth2 (Godard et al., 2019): a ResNet-18, and a decoder with reflection pads and ELU.

    It gives the disparity at full resolution. Height and width must be multiples of 32.
    """

    def __init__(self, widths: Sequence[int] = (64, 128, 256, 512)) -> None:
        super().__init__()
        skips = [widths[0], *widths]
        self.stem = nn.Sequential(_normalised(3, widths[0], 7, 2), nn.ReLU())
        self.encoder = nn.ModuleList(
            nn.Sequential(_BasicBlock(a, b), _BasicBlock(b, b))
            for a, b in zip(skips, widths, strict=False)
        )
        decoded = [widths[0] // 4, *(width // 2 for width in widths)]
        self.narrow = nn.ModuleList(map(_reflected, [*decoded[1:], widths[-1]], decoded))
        self.merge = nn.ModuleList(
            _reflected(n + more, n) for n, more in zip(decoded, [0, *skips], strict=False)
        )
        self.head = _reflected(decoded[0], 1)

    def forward(self, x: Tensor) -> Tensor:
        features = [self.stem(x)]
        x = functional.max_pool2d(features[0], 3, 2, 1)
        for stage in self.encoder:
            features.append(x := stage(x))
        for level in reversed(range(len(self.merge))):
            x = functional.interpolate(functional.elu(self.narrow[level](x)), scale_factor=2)
            x = functional.elu(self.merge[level](cat([x, features[level - 1]], 1) if level else x))
        return self.head(x).sigmoid()
