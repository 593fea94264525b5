"""A picture through a reflection-padded network, whose borders stay as bright as its middle.

Usage: reflection_image.py [PICTURE]. Saves the input and the output in reflection.png.
"""

import sys

import numpy as np
import pictures
import torch
from torch import nn

import unpool


class Soften(nn.Module):
    """Blurs at half the resolution, and again after upsampling."""

    def __init__(self) -> None:
        super().__init__()
        self.pad = nn.ReflectionPad2d(3)
        self.blur = nn.Conv2d(3, 3, 7, groups=3, bias=False)
        nn.init.constant_(self.blur.weight, 1 / 49)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        small = self.blur(self.pad(x[:, :, ::2, ::2]))
        return self.blur(self.pad(nn.functional.interpolate(small, x.shape[2:])))


model, example = Soften().eval(), torch.zeros(1, 3, 64, 64)
print(unpool.export(model, (example,), "soften.onnx", dynamic_shapes=({2: "height", 3: "width"},)))

image = pictures.load(sys.argv[1] if len(sys.argv) > 1 else None)
(softened,) = unpool.session("soften.onnx").run(None, {"x": image})
expected = model(torch.from_numpy(image)).detach().numpy()
np.testing.assert_allclose(softened, expected, atol=1 / 255)
pictures.save("reflection.png", image, softened)
