"""Turns a photo into the input of an ImageNet classifier."""

from importlib import resources

import numpy as np
from PIL import Image, ImageOps

SIZE = 224
CROP_SHARE = 0.95  # That of resnet18.a1_in1k's config.
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def cat() -> str:
    """The photo of a cat that scikit-image ships."""
    return str(resources.files("skimage") / "data" / "chelsea.png")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip deep grey to 8 bits rather than scale it.
        grey = np.asarray(image, np.float64) * 255 / (1 if image.mode == "F" else 65535)
        if not -0.5 <= grey.min() <= grey.max() <= 255.5:
            raise ValueError("grey must lie within 16 bits, or within [0, 1] for floats")
        image = Image.fromarray(np.clip(np.rint(grey), 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load(path: str) -> np.ndarray:
    """The upright centre as normalized `[224, 224, 3]`, or exits with a one-line message."""
    try:
        with Image.open(path) as stored:
            image = _to_rgb(ImageOps.exif_transpose(stored))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SystemExit(f"cannot read {path} as an image: {error}") from None
    side = min(image.size) * CROP_SHARE
    left, top = (image.width - side) / 2, (image.height - side) / 2
    centre = image.resize(
        (SIZE, SIZE), Image.Resampling.BICUBIC, (left, top, left + side, top + side)
    )
    return (np.asarray(centre, np.float32) / 255 - MEAN) / STD
