"""Colour images as squares of one size, with the classes that their folders name."""

import io
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from dpzv.data import expansion, parts
from dpzv.data.albums import Picture
from dpzv.data.dataset import Labels
from dpzv.data.pieces import Box
from dpzv.errors import InputError
from dpzv.text import quote

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")


def read_pieces(pictures: Iterable[Picture], side: int, box: Box) -> tuple[NDArray[np.uint8], int]:
    """[rows, 3, height, width], and how many of the last rows are test rows."""
    content = bytearray()

    def decoded() -> Iterator[Picture]:
        for picture in pictures:
            pixels = _square(picture, side)[box.top : box.bottom, box.left : box.right]
            content.extend(pixels.transpose(2, 0, 1).tobytes())
            yield picture

    rows, _, test_rows = _arrange(decoded())
    shape = len(rows), 3, box.bottom - box.top, box.right - box.left
    pieces = np.frombuffer(content, np.uint8).reshape(shape)
    for line in np.ndindex(shape[1:3]):  # a line of pixels at a time, so they are never held twice
        pieces[:, *line] = pieces[rows, *line]
    return pieces, test_rows


def read_classes(pictures: Iterable[Picture], stated: Sequence[str] | None) -> tuple[Labels, int]:
    _, names, test_rows = _arrange(pictures)
    classes = tuple(stated or sorted(set(names[: len(names) - test_rows])))
    index = {name: number for number, name in enumerate(classes)}
    if len(classes) < 2:
        raise InputError(f"all the images are of one class, {quote(classes[0])}. Add another.")
    for name in sorted(set(names) - index.keys()):
        where = "server.classes" if stated else "the training images"
        raise InputError(f"some images are of the class {quote(name)}, which {where} lack")
    values = np.array([index[name] for name in names], np.int64)
    return Labels(values, np.ones(len(values), bool), classes, stated is not None), test_rows


def _arrange(pictures: Iterable[Picture]) -> tuple[list[int], list[str], int]:
    """The pictures' places and classes in the data set's order, and how many are test rows."""
    paths, digests = [], []
    for picture in pictures:
        paths.append(tuple(map(sys.intern, picture.path)))
        digests.append(parts.digest([bytes(picture.content)]))
    if not paths:
        raise InputError("data.root: the archive holds no images")
    levels = zip(*(path[:-2] for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))  # around them all
    firsts = {path[shared] for path in paths}
    in_parts = all(map(parts.is_part, firsts))
    held_out = parts.held_out(firsts) if in_parts else set()
    depth = shared + in_parts
    for path in (path for path in paths if len(path) < depth + 2):
        raise InputError(
            f"data.root: the image {'/'.join(path)!r} is in no class's folder. Lay the images out "
            "as CLASS/FILE, or as train/CLASS/FILE and test/CLASS/FILE."
        )
    is_test = [path[shared] in held_out for path in paths]
    rows = parts.order(digests, is_test)
    # macOS spells accents in file names in another way.
    classes = [unicodedata.normalize("NFC", paths[row][depth]) for row in rows]
    return rows, classes, sum(is_test)


def _square(picture: Picture, side: int) -> NDArray[np.uint8]:
    """[side, side, 3]: upright, scaled until the shorter side fits, and cut to the middle."""
    name = f"the image {'/'.join(picture.path)!r}"
    image: Image.Image
    try:
        if isinstance(picture.content, bytes):
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(io.BytesIO(picture.content), formats=_FORMATS)
            image.draft("RGB", (side, side))  # a large JPEG decodes faster at a smaller scale
            pixels, size = image.width * image.height, len(picture.content)
            expansion.PIXELS.check(pixels, size, name, "Shrink or remove it.")
            ImageOps.exif_transpose(image, in_place=True)
        else:
            image = Image.fromarray(picture.content)
        if image.mode.startswith("I"):  # 16 bits, which a conversion would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB")
        return np.asarray(
            image if image.size == (side, side) else ImageOps.fit(image, (side, side))
        )
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "it is no known image" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"{name} cannot be read: {cause}. Repair or remove it.") from error
