"""Small PyTorch networks that use the operators, for the demo, the benchmarks and the tests."""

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
    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        middle = nn.Conv2d(width // 4, width // 4, 3, 1, dilation, dilation, bias=False)
        self.branch = _branch(width, width, middle)
        self.activation = nn.PReLU(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x + self.branch(x))


class _Down(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(3, 2, 1, return_indices=True)
        self.branch = _branch(before, after, nn.Conv2d(after // 4, after // 4, 3, 1, 1), stride=2)
        self.activation = nn.PReLU(after)
        self.new_channels = after - before

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pooled, indices = self.pool(x)
        pooled = functional.pad(pooled, (0, 0, 0, 0, 0, self.new_channels))
        return self.activation(pooled + self.branch(x)), indices


class _Up(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.narrow = nn.Sequential(nn.Conv2d(before, after, 1, bias=False), nn.BatchNorm2d(after))
        self.unpool = nn.MaxUnpool2d(3, 2, 1)
        self.branch = _branch(before, after, nn.ConvTranspose2d(after // 4, after // 4, 3, 2, 1, 1))
        self.activation = nn.PReLU(after)

    def forward(self, x: Tensor, indices: Tensor, size: Sequence[int]) -> Tensor:
        return self.activation(self.unpool(self.narrow(x), indices, size) + self.branch(x))


class ENet(nn.Module):
    """ENet's stages, with overlapping 3x3 pools. Height and width must be multiples of 8."""

    def __init__(self, classes: int = 19, dilations: Sequence[int] = (1, 2, 1, 4, 1, 8, 1, 16)):
        super().__init__()
        self.stem = nn.Conv2d(3, 13, 3, 2, 1, bias=False)
        self.stem_activation = nn.Sequential(nn.BatchNorm2d(16), nn.PReLU(16))
        self.down1, self.down2 = _Down(16, 64), _Down(64, 128)
        self.stage1 = nn.Sequential(*(_Bottleneck(64) for _ in range(4)))
        self.stage2 = nn.Sequential(*(_Bottleneck(128, d) for d in [*dilations] * 2))
        self.up2, self.up1 = _Up(128, 64), _Up(64, 16)
        self.stage3 = nn.Sequential(_Bottleneck(64), _Bottleneck(64))
        self.classifier = nn.Sequential(_Bottleneck(16), nn.ConvTranspose2d(16, classes, 2, 2))

    def forward(self, x: Tensor) -> Tensor:
        half = self.stem_activation(cat([self.stem(x), functional.max_pool2d(x, 2)], 1))
        x, indices1 = self.down1(half)
        quarter = self.stage1(x)
        x, indices2 = self.down2(quarter)
        x = self.stage3(self.up2(self.stage2(x), indices2, quarter.shape))
        return self.classifier(self.up1(x, indices1, half.shape))


def _decoder(
    pad: type[nn.Module], convolution: type[nn.Module], stages: Sequence[Sequence[int]]
) -> list[nn.Module]:
    """Reflection-padded convolutions through each stage's widths, upsampling between stages."""
    layers: list[nn.Module] = []
    for stage in stages:
        for before, after in pairwise(stage):
            layers += [pad(1), convolution(before, after, 3), nn.ReLU()]
        layers.append(nn.Upsample(scale_factor=2))
    return layers[:-2]


class StyleDecoder(nn.Sequential):
    """The decoder of AdaIN style transfer: `width` channels in, an image 8 times as large out."""

    def __init__(self, width: int = 512) -> None:
        a, b, c = width // 2, width // 4, width // 8
        stages = [(width, a), (a, a, a, a, b), (b, b, c), (c, c, 3)]
        super().__init__(*_decoder(nn.ReflectionPad2d, nn.Conv2d, stages))


class VideoDecoder(nn.Sequential):
    """A 3D decoder: 16 channels in, a clip 4 times as long, high and wide out."""

    def __init__(self, width: int = 128) -> None:
        a, b = width // 2, width // 4
        stages = [(16, width, width), (width, a, a), (a, b, 3)]
        super().__init__(*_decoder(nn.ReflectionPad3d, nn.Conv3d, stages))
