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

from dpzv.data import limits, predefined_splits
from dpzv.data.dataset import Labels
from dpzv.data.images.sources import RawImage
from dpzv.data.partition import Box
from dpzv.errors import InputError
from dpzv.text import quote

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")


def read_crops(raws: Iterable[RawImage], side: int, box: Box) -> tuple[NDArray[np.uint8], int]:
    """[rows, 3, height, width], and how many of the last rows are test rows."""
    content = bytearray()

    def decoded() -> Iterator[RawImage]:
        for raw in raws:
            pixels = _square(raw, side)[box.top : box.bottom, box.left : box.right]
            content.extend(pixels.transpose(2, 0, 1).tobytes())
            yield raw

    rows, _, test_rows = _arrange(decoded())
    shape = len(rows), 3, box.bottom - box.top, box.right - box.left
    crops = np.frombuffer(content, np.uint8).reshape(shape)
    for line in np.ndindex(shape[1:3]):  # a line of pixels at a time, so they are never held twice
        crops[:, *line] = crops[rows, *line]
    return crops, test_rows


def read_classes(raws: Iterable[RawImage], stated: Sequence[str] | None) -> tuple[Labels, int]:
    _, names, test_rows = _arrange(raws)
    classes = tuple(stated or sorted(set(names[: len(names) - test_rows])))
    index = {name: number for number, name in enumerate(classes)}
    if len(classes) < 2:
        raise InputError(f"all the images are of one class, {quote(classes[0])}. Add another.")
    for name in sorted(set(names) - index.keys()):
        where = "server.classes" if stated else "the training images"
        raise InputError(f"some images are of the class {quote(name)}, which {where} lack")
    values = np.array([index[name] for name in names], np.int64)
    return Labels(values, np.ones(len(values), bool), classes, stated is not None), test_rows


def _arrange(raws: Iterable[RawImage]) -> tuple[list[int], list[str], int]:
    """The images' places and classes in the data set's order, and how many are test rows."""
    paths, digests = [], []
    for raw in raws:
        paths.append(tuple(map(sys.intern, raw.path)))
        digests.append(predefined_splits.digest([bytes(raw.content)]))
    if not paths:
        raise InputError("data.root: the archive holds no images")
    levels = zip(*(path[:-2] for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))  # around them all
    firsts = {path[shared] for path in paths}
    in_splits = all(map(predefined_splits.is_split_name, firsts))
    held_out = predefined_splits.held_out(firsts) if in_splits else set()
    depth = shared + in_splits
    for path in (path for path in paths if len(path) < depth + 2):
        raise InputError(
            f"data.root: the image {'/'.join(path)!r} is in no class's folder. Lay the images out "
            "as CLASS/FILE, or as train/CLASS/FILE and test/CLASS/FILE."
        )
    is_test = [path[shared] in held_out for path in paths]
    rows = predefined_splits.order(digests, is_test)
    # macOS spells accents in file names in another way.
    classes = [unicodedata.normalize("NFC", paths[row][depth]) for row in rows]
    return rows, classes, sum(is_test)


def _square(raw: RawImage, side: int) -> NDArray[np.uint8]:
    """[side, side, 3]: upright, scaled until the shorter side fits, and cut to the middle."""
    name = f"the image {'/'.join(raw.path)!r}"
    image: Image.Image
    try:
        if isinstance(raw.content, bytes):
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(io.BytesIO(raw.content), formats=_FORMATS)
            image.draft("RGB", (side, side))  # a large JPEG decodes faster at a smaller scale
            pixels, size = image.width * image.height, len(raw.content)
            limits.PIXELS.check(pixels, size, name, "Shrink or remove it.")
            ImageOps.exif_transpose(image, in_place=True)
        else:
            image = Image.fromarray(raw.content)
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
