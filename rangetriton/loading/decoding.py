"""One image file, as the RGB picture that a viewer would show."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from rangetriton.errors import RangetritonError
from rangetriton.loading.files import check_file, first_line

MAX_IMAGE_BYTES = 256 * 2**20
MAX_PIXELS = 80_000_000
# Whatever a file is called, only these decoders see it: Pillow hands EPS, for one, to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def checked_digest(path: Path) -> str:
    """The SHA-256 of a file that is known to decode to its end."""
    check_file(path, "image", MAX_IMAGE_BYTES)
    content = path.read_bytes()
    with _opened(path, content) as image:
        image.draft(None, (1, 1))  # a JPEG is still read in full, but decoded at an eighth of its size
        image.load()
    return hashlib.sha256(content).hexdigest()


def decode(path: Path) -> Image.Image:
    with _opened(path, path.read_bytes()) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16 bits a pixel, which convert() would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _opened(path: Path, content: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F":
                raise ValueError("floating-point pixels have no fixed range")
            yield image
    except Image.DecompressionBombError:
        raise RangetritonError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise RangetritonError(
            f"{path} is not an image in one of the formats {', '.join(_FORMATS)}. Convert or remove it."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise RangetritonError(
            f"Cannot decode the image {path} ({first_line(error)}). Replace or remove it."
        ) from None
