"""Pictures in and out, for the examples. Needs Pillow."""

import numpy as np
from PIL import Image, ImageDraw, ImageOps


def load(path: str | None) -> np.ndarray:
    """That picture, or else a drawn one, as float32 [1, 3, height, width] from 0 to 1."""
    if path:
        picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    else:
        picture = Image.new("RGB", (241, 161), "skyblue")
        draw = ImageDraw.Draw(picture)
        draw.rectangle((0, 115, 241, 161), "forestgreen")
        draw.ellipse((175, 15, 220, 60), "gold")
        draw.rectangle((45, 75, 115, 135), "white")
        draw.polygon([(35, 75), (80, 35), (125, 75)], "firebrick")
    return np.ascontiguousarray(np.asarray(picture, np.float32).transpose(2, 0, 1)[None] / 255)


def save(path: str, *images: np.ndarray) -> None:
    """Side by side. Each is like the result of `load`, or grey with one channel."""
    row = np.concatenate([np.broadcast_to(x[0], (3, *x.shape[2:])) for x in images], axis=2)
    Image.fromarray((row.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)).save(path)
    print("saved", path)
