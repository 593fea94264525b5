"""Generators and decoders of pictures, sound and video, which pad and upsample."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional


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


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


def _reflected(before: int, after: int, kernel: int) -> list[nn.Module]:
    return [nn.ReflectionPad2d(kernel // 2), nn.Conv2d(before, after, kernel)]


class CycleGANGenerator(nn.Sequential):
    """The residual generator of CycleGAN (Zhu et al., 2017), with instance norms."""

    def __init__(self, width: int = 64, blocks: int = 9) -> None:
        def normalised(channels: int) -> list[nn.Module]:
            return [nn.InstanceNorm2d(channels), nn.ReLU()]

        wide = 4 * width
        layers = [*_reflected(3, width, 7), *normalised(width)]
        for n in width, 2 * width:
            layers += [nn.Conv2d(n, 2 * n, 3, 2, 1), *normalised(2 * n)]
        for _ in range(blocks):
            first = [*_reflected(wide, wide, 3), *normalised(wide)]
            layers.append(_Residual(*first, *_reflected(wide, wide, 3), nn.InstanceNorm2d(wide)))
        for n in 2 * width, width:
            layers += [nn.ConvTranspose2d(2 * n, n, 3, 2, 1, 1), *normalised(n)]
        super().__init__(*layers, *_reflected(width, 3, 7), nn.Tanh())


class MelGANGenerator(nn.Sequential):
    """MelGAN (Kumar et al., 2019): 80 mel bands in, 256 samples of sound for each frame out."""

    def __init__(self, width: int = 512, factors: Sequence[int] = (8, 8, 2, 2)) -> None:
        def convolution(before: int, after: int, kernel: int, dilation: int = 1) -> list[nn.Module]:
            pad = [nn.ReflectionPad1d(kernel // 2 * dilation)] if kernel > 1 else []
            return [nn.LeakyReLU(0.2), *pad, nn.Conv1d(before, after, kernel, dilation=dilation)]

        layers = convolution(80, width, 7)[1:]
        for factor in factors:
            width //= 2
            layers += [
                nn.LeakyReLU(0.2),
                nn.ConvTranspose1d(2 * width, width, 2 * factor, factor, factor // 2),
            ]
            for dilation in 1, 3, 9:
                branch = [*convolution(width, width, 3, dilation), *convolution(width, width, 1)]
                layers.append(_Residual(*branch, shortcut=nn.Conv1d(width, width, 1)))
        super().__init__(*layers, *convolution(width, 1, 7), nn.Tanh())


class _CausalConv3d(nn.Conv3d):
    """A frame sees only itself and the two before it."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__(before, after, 3)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(functional.pad(x, (1, 1, 1, 1, 2, 0), "replicate"))


class VideoVAEDecoder(nn.Sequential):
    """The decoder of a causal video autoencoder, as in MAGVIT-v2 (Yu et al., 2023).

    It takes 16 channels, and doubles time, height and width between the stages of `widths`.
    """

    def __init__(self, widths: Sequence[int] = (256, 128, 64), groups: int = 32) -> None:
        def activated(before: int, after: int) -> list[nn.Module]:
            return [nn.GroupNorm(groups, before, 1e-6), nn.SiLU(), _CausalConv3d(before, after)]

        def block(before: int, after: int) -> nn.Module:
            shortcut = None if before == after else nn.Conv3d(before, after, 1)
            return _Residual(*activated(before, after), *activated(after, after), shortcut=shortcut)

        layers = [
            _CausalConv3d(16, widths[0]),
            block(widths[0], widths[0]),
            block(widths[0], widths[0]),
        ]
        for before, after in pairwise(widths):
            layers += [nn.Upsample(scale_factor=2), _CausalConv3d(before, before)]
            layers += [block(before, after), block(after, after)]
        super().__init__(*layers, *activated(widths[-1], 3))
