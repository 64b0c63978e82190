import hashlib

import numpy as np
import pytest
from PIL import Image

from rangetriton.errors import RangetritonError
from rangetriton.loading import decoding
from rangetriton.loading.decoding import checked_digest, decode


@pytest.mark.parametrize(
    ("mode", "colour", "name", "expected"),
    [
        ("L", 100, "grey.JPEG", (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "print.jpg", (255, 0, 0)),
        ("RGBA", (0, 0, 255, 255), "opaque.PNG", (0, 0, 255)),
        ("RGBA", (0, 0, 0, 0), "transparent.png", (255, 255, 255)),
        ("I;16", 0x4000, "deep.png", (64, 64, 64)),
        ("1", 1, "bilevel.bmp", (255, 255, 255)),
    ],
)
def test_any_mode_decodes_to_the_colour_a_viewer_shows(tmp_path, mode, colour, name, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / name)
    assert checked_digest(tmp_path / name) == hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()
    np.testing.assert_allclose(np.asarray(decode(tmp_path / name))[4, 4], expected, atol=2)


def test_exif_rotation_is_applied(tmp_path):
    upright = np.random.default_rng(0).integers(0, 256, (6, 4, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it 90° clockwise
    Image.fromarray(np.rot90(upright)).save(tmp_path / "phone.png", exif=exif)
    assert np.array_equal(np.asarray(decode(tmp_path / "phone.png")), upright)


def test_data_after_the_end_mark_is_no_damage(write_image):
    path = write_image("phone.jpg")
    pixels = np.asarray(decode(path))
    path.write_bytes(path.read_bytes() + b"a motion photo's video")
    assert checked_digest(path)
    assert np.array_equal(np.asarray(decode(path)), pixels)


def test_damage_inside_a_file_is_named_when_it_is_decoded(write_image):
    path = write_image("holed.png", (128, 128))
    content = path.read_bytes()
    path.write_bytes(content[:1000] + content[9000:])
    with pytest.raises(RangetritonError, match=r"holed\.png"):
        decode(path)


@pytest.mark.parametrize("name", ["cut.jpg", "cut.png", "cut.bmp", "cut.webp"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.95])
def test_truncated_image_is_named(write_image, name, kept):
    path = write_image(name, (128, 128))
    content = path.read_bytes()
    path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(RangetritonError, match=name):
        checked_digest(path)


@pytest.mark.parametrize("limit", ["MAX_PIXELS", "MAX_IMAGE_BYTES"])
def test_limits_are_enforced(write_image, monkeypatch, limit):
    monkeypatch.setattr(decoding, limit, 100)
    with pytest.raises(RangetritonError, match=r"big\.png.*limit"):
        checked_digest(write_image("big.png"))
