"""Every kind of photo reaches the network as the same upright RGB picture."""

import numpy as np
import pytest
from PIL import Image

from examples import photos

CAT = Image.open(photos.cat())
GREY = CAT.convert("L")


def rotated_with_exif():
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: turn right to show.
    return CAT.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


def half_transparent():
    pixels = np.array(CAT.convert("RGBA"))
    pixels[:150, :, 3] = 0
    shown = np.array(CAT)
    shown[:150] = 255
    return Image.fromarray(pixels), {}, Image.fromarray(shown)


SIXTEEN_BIT = np.asarray(GREY).astype(np.uint16) * 257
KINDS = {
    "grey.png": (GREY, {}, GREY.convert("RGB")),
    "grey-alpha.png": (GREY.convert("LA"), {}, GREY.convert("RGB")),
    "rgba.png": half_transparent(),
    "palette.gif": (CAT.quantize(), {}, CAT.quantize().convert("RGB")),
    "cmyk.tiff": (CAT.convert("CMYK"), {}, CAT),
    "sixteen.png": (Image.fromarray(SIXTEEN_BIT), {}, GREY.convert("RGB")),
    "sixteen.tiff": (Image.fromarray(SIXTEEN_BIT.astype(">u2")), {}, GREY.convert("RGB")),
    "float.tiff": (Image.fromarray(np.asarray(GREY, np.float32) / 255), {}, GREY.convert("RGB")),
    "rotated.png": (*rotated_with_exif(), CAT),
}


@pytest.mark.parametrize("name", KINDS)
def test_kinds_of_photo(name, tmp_path):
    stored, options, shown = KINDS[name]
    stored.save(tmp_path / name, **options)
    shown.save(tmp_path / "shown.png")
    found = photos.load(tmp_path / name)
    assert found.shape == (224, 224, 3) and found.dtype == np.float32
    np.testing.assert_array_equal(found, photos.load(tmp_path / "shown.png"))


@pytest.mark.parametrize("kind", ["text", "truncated", "missing", "folder"])
def test_what_is_no_image_gets_one_line(kind, tmp_path):
    path = tmp_path / "photo.png"
    if kind == "text":
        path.write_text("not a photo")
    elif kind == "truncated":
        CAT.save(path)
        path.write_bytes(path.read_bytes()[:5000])
    elif kind == "folder":
        path.mkdir()
    with pytest.raises(SystemExit, match=r"^cannot read .*photo.png as an image: [^\n]+$"):
        photos.load(path)
