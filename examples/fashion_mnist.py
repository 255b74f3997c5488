"""Reads Fashion-MNIST's four IDX files, compressed or not."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASSES = 10
LEAST_SIDE = 4  # Network in Network halves the image twice.
MEAN, DEVIATION = 72.94, 90.02  # Of the training pixels.


class DataError(ValueError):
    """The message names the file, and what is wrong with it."""


def load(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    """The uint8 images (N, H, W) and the labels of "train" or "t10k"."""
    images = _read(path := _find(folder, f"{part}-images", 3), 3)
    if (side := min(images.shape[1:])) < LEAST_SIDE:
        raise DataError(f"{path} has images with a side of {side}, but {LEAST_SIDE} is the least")
    path = _find(folder, f"{part}-labels", 1)
    labels = _read(path, 1).long()
    if len(labels) != len(images):
        raise DataError(f"{path} holds {len(labels)} labels, but there are {len(images)} images")
    if labels.max() >= CLASSES:
        raise DataError(f"{path} holds the label {labels.max()}, but there are {CLASSES} classes")
    return images, labels


def _find(folder: Path, stem: str, dims: int) -> Path:
    """Also where torchvision puts them, and under the names that unpacking them may give."""
    for place in (folder, folder / "raw", folder / "FashionMNIST" / "raw"):
        if found := [path for path in place.glob(f"{stem}[-.]idx{dims}*") if path.is_file()]:
            # The archive first: a download or an unpacking that was stopped leaves files beside it.
            return min(found, key=lambda path: (path.suffix != ".gz", path))
    raise DataError(
        f"there is no {stem}-idx{dims}-ubyte.gz in {folder}; install Debian's "
        "dataset-fashion-mnist, or name the folder of the four files with --data"
    )


def _read(path: Path, dims: int) -> Tensor:
    content = path.read_bytes()
    if content[:2] == b"\x1f\x8b":  # Not by its name: a browser may unpack it and keep that.
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise DataError(f"{path} is cut short or damaged ({error})") from error
    start = 4 + 4 * dims
    if len(content) < start or content[:4] != bytes([0, 0, 8, dims]):
        raise DataError(f"{path} is no {dims}-D IDX file of bytes; it begins with {content[:16]!r}")
    shape = struct.unpack(f">{dims}I", content[4:start])
    if len(content) - start != math.prod(shape) or 0 in shape:
        raise DataError(
            f"{path} holds {len(content) - start} values, but its header gives the shape {shape}"
        )
    return torch.frombuffer(bytearray(content[start:]), dtype=torch.uint8).view(shape)
