"""Segmentation networks that pool and unpool."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, cat, nn
from torch.nn import functional


def _convolutions(widths: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        convolution = nn.Conv2d(before, after, 3, padding=1)
        # The default initialisation fades the signal out over this many layers.
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers)


class SegNet(nn.Module):
    """A VGG-16 encoder, and its mirror image, which unpools with the encoder's indices."""

    def __init__(
        self,
        widths: Sequence[int] = (64, 128, 256, 512, 512),
        depths: Sequence[int] = (2, 2, 3, 3, 3),
        classes: int = 12,
    ) -> None:
        super().__init__()
        stages = list(zip([3, *widths], widths, depths, strict=False))
        self.encoder = nn.ModuleList(_convolutions([a] + [b] * n) for a, b, n in stages)
        self.decoder = nn.ModuleList(
            _convolutions([b] * n + ([a] if i else [])) for i, (a, b, n) in enumerate(stages)
        )
        self.classifier = nn.Conv2d(widths[0], classes, 3, padding=1)
        self.pool = nn.MaxPool2d(2, return_indices=True)
        self.unpool = nn.MaxUnpool2d(2)

    def forward(self, x: Tensor) -> Tensor:
        pooled = []
        for stage in self.encoder:
            features = stage(x)
            x, indices = self.pool(features)
            pooled.append((indices, features.shape))
        for stage in reversed(self.decoder):
            indices, shape = pooled.pop()
            x = stage(self.unpool(x, indices, output_size=shape))
        return self.classifier(x)


def _branch(before: int, after: int, middle: nn.Module, stride: int = 1) -> nn.Sequential:
    """Narrows to a quarter of `after`, applies `middle`, and widens again."""
    narrow = after // 4
    return nn.Sequential(
        *(nn.Conv2d(before, narrow, stride, stride, bias=False), nn.BatchNorm2d(narrow)),
        *(nn.PReLU(narrow), middle, nn.BatchNorm2d(narrow), nn.PReLU(narrow)),
        *(nn.Conv2d(narrow, after, 1, bias=False), nn.BatchNorm2d(after)),
    )


class _Bottleneck(nn.Module):
    """A dilation of 0 stands for a 5x1 and a 1x5 convolution."""

    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        narrow = width // 4
        middle: nn.Module
        if dilation:
            middle = nn.Conv2d(narrow, narrow, 3, 1, dilation, dilation, bias=False)
        else:
            tall = nn.Conv2d(narrow, narrow, (5, 1), padding=(2, 0), bias=False)
            middle = nn.Sequential(tall, nn.Conv2d(narrow, narrow, (1, 5), padding=(0, 2)))
        self.branch = _branch(width, width, middle)
        self.activation = nn.PReLU(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x + self.branch(x))


class _Down(nn.Module):
    def __init__(self, before: int, after: int, window: int) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(window, 2, (window - 1) // 2, return_indices=True)
        self.branch = _branch(before, after, nn.Conv2d(after // 4, after // 4, 3, 1, 1), stride=2)
        self.activation = nn.PReLU(after)
        self.new_channels = after - before

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pooled, indices = self.pool(x)
        pooled = functional.pad(pooled, (0, 0, 0, 0, 0, self.new_channels))
        return self.activation(pooled + self.branch(x)), indices


class _Up(nn.Module):
    def __init__(self, before: int, after: int, window: int) -> None:
        super().__init__()
        self.narrow = nn.Sequential(nn.Conv2d(before, after, 1, bias=False), nn.BatchNorm2d(after))
        self.unpool = nn.MaxUnpool2d(window, 2, (window - 1) // 2)
        self.branch = _branch(before, after, nn.ConvTranspose2d(after // 4, after // 4, 3, 2, 1, 1))
        self.activation = nn.PReLU(after)

    def forward(self, x: Tensor, indices: Tensor, size: Sequence[int]) -> Tensor:
        return self.activation(self.unpool(self.narrow(x), indices, size) + self.branch(x))


class ENet(nn.Module):
    """ENet's stages, with overlapping 3x3 pools. Height and width must be multiples of 8."""

    def __init__(
        self,
        classes: int = 19,
        dilations: Sequence[int] = (1, 2, 1, 4, 1, 8, 1, 16),
        window: int = 3,
    ) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 13, 3, 2, 1, bias=False)
        self.stem_activation = nn.Sequential(nn.BatchNorm2d(16), nn.PReLU(16))
        self.down1, self.down2 = _Down(16, 64, window), _Down(64, 128, window)
        self.stage1 = nn.Sequential(*(_Bottleneck(64) for _ in range(4)))
        self.stage2 = nn.Sequential(*(_Bottleneck(128, d) for d in [*dilations] * 2))
        self.up2, self.up1 = _Up(128, 64, window), _Up(64, 16, window)
        self.stage3 = nn.Sequential(_Bottleneck(64), _Bottleneck(64))
        self.classifier = nn.Sequential(_Bottleneck(16), nn.ConvTranspose2d(16, classes, 2, 2))

    def forward(self, x: Tensor) -> Tensor:
        half = self.stem_activation(cat([self.stem(x), functional.max_pool2d(x, 2)], 1))
        x, indices1 = self.down1(half)
        quarter = self.stage1(x)
        x, indices2 = self.down2(quarter)
        x = self.stage3(self.up2(self.stage2(x), indices2, quarter.shape))
        return self.classifier(self.up1(x, indices1, half.shape))


class OriginalENet(ENet):
    """ENet as in its paper (Paszke et al., 2016): 2x2 pools, and asymmetric convolutions."""

    def __init__(self, classes: int = 19) -> None:
        super().__init__(classes, dilations=(1, 2, 0, 4, 1, 8, 0, 16), window=2)


def _normalised_pair(before: int, middle: int, after: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in (before, middle), (middle, after):
        convolution = nn.Conv3d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.GroupNorm(8, outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet3D(nn.Module):
    """The 3D U-Net (Cicek et al., 2016), with group norms and nearest upsampling.

    Args:
        widths: The channels at each resolution, all multiples of 16.
    """

    def __init__(self, widths: Sequence[int] = (32, 64, 128), classes: int = 2) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(
            _normalised_pair(a, b // 2, b) for a, b in pairwise([1, *widths])
        )
        self.decoder = nn.ModuleList(_normalised_pair(a + b, a, a) for a, b in pairwise(widths))
        self.classifier = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, stage in enumerate(self.encoder):
            skips.append(x := stage(functional.max_pool3d(x, 2) if level else x))
        for stage, skip in zip(reversed(self.decoder), reversed(skips[:-1]), strict=True):
            x = stage(cat([skip, functional.interpolate(x, skip.shape[2:])], 1))
        return self.classifier(x)
