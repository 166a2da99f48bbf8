"""Where colour images come from: a folder, an archive, `datasets`, or torchvision's CIFAR-10."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpzv.data import hub, limits
from dpzv.data.downloads import download
from dpzv.data.predefined_splits import held_out
from dpzv.errors import InputError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_DAMAGE = (
    EOFError,
    OSError,
    RuntimeError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


class RawImage(NamedTuple):
    path: tuple[str, ...]  # the folders, which name its split and class, then the file
    content: bytes | NDArray[np.uint8]  # a file's bytes, or pixels [height, width, 3]


def from_files(name: str, root: Path) -> Iterator[RawImage]:
    """`root` is an image folder, an archive of one, or a folder that holds one such archive."""
    try:
        if root.is_dir() and (files := _image_files(root)):
            for file in files:
                _require_small(file, file.stat().st_size)
                yield RawImage(file.relative_to(root).parts, file.read_bytes())
        elif archive := _archive(root):
            yield from _from_archive(archive)
        elif name == "cifar10":
            yield from _from_torchvision(root)
        else:
            what = "holds no images" if root.exists() else "does not exist"
            raise InputError(
                f"data.root: {root} {what}. It must be a folder, tar or zip with a folder for each "
                f"class, whose files end in one of {', '.join(SUFFIXES)}."
            )
    except _DAMAGE as error:
        raise InputError(f"data.root: {root} is damaged or cannot be read: {error}") from error


def from_hub(name: str, label: str) -> Iterator[RawImage]:
    splits = hub.load_splits(name, label)
    from datasets import Image

    test_splits = held_out(splits)
    for part, split in splits.items():
        columns = [column for column, kind in split.features.items() if isinstance(kind, Image)]
        if not columns:
            raise InputError(f"data.hub: {name!r} has no column of images")
        files = split.cast_column(columns[0], Image(decode=False))[columns[0]]
        for row, (file, its_class) in enumerate(zip(files, hub.labels(split, label), strict=True)):
            if file and its_class:
                path = "test" if part in test_splits else "train", its_class, f"row {row}"
                yield RawImage(path, file["bytes"] or Path(file["path"]).read_bytes())


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_image(path: Sequence[str]) -> bool:
    hidden = any(map(_is_hidden, path))
    return not hidden and bool(path) and path[-1].lower().endswith(SUFFIXES)


def _image_files(root: Path) -> list[Path]:
    files, seen = [], set()
    for folder, inner, names in os.walk(root, onerror=_fail, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link that leads back up
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not _is_hidden(name))
        files += [Path(folder, name) for name in sorted(names) if _is_image([name])]
    return files


def _fail(error: OSError) -> None:
    raise error


def _archive(root: Path) -> Path | None:
    if not root.is_dir():
        return root if root.exists() else None
    # torchvision's own download is an archive too, but not of images.
    found = [
        file
        for file in sorted(root.iterdir())
        if file.name.lower().endswith(_ARCHIVES) and file.name != "cifar-10-python.tar.gz"
    ]
    if len(found) > 1:
        raise InputError(f"data.root: {root} holds several archives. Name one, or unpack them.")
    return found[0] if found else None


def _from_archive(archive: Path) -> Iterator[RawImage]:
    """Nothing is unpacked to disk."""
    about = archive.stat().st_size, f"data.root: {archive}", "If it holds real images, unpack it."
    total = 0
    for count, (name, size, file) in enumerate(_members(archive), 1):
        limits.ARCHIVE_ENTRIES.check(count, *about)
        limits.BYTES.check(total := total + size, *about)
        if file and _is_image(path := PurePosixPath(name).parts):
            _require_small(name, size)
            yield RawImage(path, file.read(size))


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Each entry's name, size and, if it may be an image, its content."""
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                name = entry.filename.replace("\\", "/")
                if not entry.is_dir() and _is_image(PurePosixPath(name).parts):
                    with zipped.open(entry) as file:
                        yield name, entry.file_size, file
        return
    with tarfile.open(archive) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            # Every entry counts, since even skipping one decompresses it.
            yield member.name, member.size, tar.extractfile(member) if member.isfile() else None


def _require_small(name: object, size: int) -> None:
    if size > limits.MAX_IMAGE_BYTES:
        most = limits.MAX_IMAGE_BYTES >> 20
        raise InputError(f"data.root: {name} is over {most} MiB. Shrink the image.")


def _from_torchvision(root: Path) -> Iterator[RawImage]:
    from torchvision.datasets import CIFAR10

    if not (root / "cifar-10-batches-py").is_dir() or (root / ".lock").exists():
        download("cifar10", "CIFAR10", root, "it as an image folder, or as torchvision stores it")
    for part in "train", "test":
        # torchvision opens these files only if they have their published checksums.
        found = CIFAR10(root, train=part == "train")
        for row, (pixels, target) in enumerate(zip(found.data, found.targets, strict=True)):
            yield RawImage((part, found.classes[target], f"row {row}"), pixels)
