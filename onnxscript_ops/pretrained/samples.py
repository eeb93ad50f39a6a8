"""The user's samples: texts, and files of texts, pictures and sound."""

from __future__ import annotations

import codecs
import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from onnxscript_ops.pretrained.errors import CheckpointError
from onnxscript_ops.verifier.errors import one_line

Sample = str | os.PathLike[str]
_PICTURES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_KINDS = ".txt with a text on each line, .wav, or a picture such as .png or .jpg"
#: What file managers leave in a folder.
_LITTER = ("thumbs.db", "desktop.ini")


@dataclasses.dataclass
class Samples:
    texts: list[str] = dataclasses.field(default_factory=list)
    #: Each picture in bytes, as height by width by colour.
    images: list[Tensor] = dataclasses.field(default_factory=list)
    #: Each sound as one channel from -1 to 1, with its rate.
    sounds: list[tuple[Tensor, int]] = dataclasses.field(default_factory=list)


def read(given: Sequence[Sample] | None) -> Samples:
    """Read the samples. A string is a text, and a path is a file or a folder of files."""
    if isinstance(given, str | os.PathLike):
        raise TypeError("samples is a list of texts and of paths, and not one of them.")
    found = Samples()
    for sample in given or ():
        if isinstance(sample, str):
            found.texts.append(sample)
        elif isinstance(sample, os.PathLike):
            for path in _files(Path(sample)):
                _add(path, found)
        else:
            raise TypeError(f"A sample is a text or a pathlib.Path, not {type(sample).__name__}.")
    return found


def resampled(sound: Tensor, rate: int, wanted: int) -> Tensor:
    from scipy.signal import resample_poly

    return torch.from_numpy(resample_poly(sound.numpy(), wanted, rate)).float()


def _files(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise CheckpointError(f"There are no samples at {path}: it does not exist.")
    files = [path]
    if path.is_dir():
        shown = (x for x in path.rglob("*") if "/." not in f"/{x.relative_to(path).as_posix()}")
        files = sorted(x for x in shown if x.is_file() and x.name.lower() not in _LITTER)
    if not files:
        raise CheckpointError(f"There are no samples in {path}: it is empty.")
    yield from files


def _add(path: Path, found: Samples) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".wav", *_PICTURES):
        raise CheckpointError(f"Cannot read samples from {path}: give {_KINDS}.")
    try:
        if suffix == ".txt":
            found.texts += _lines(path)
        elif suffix == ".wav":
            found.sounds.append(_sound(path))
        else:
            found.images.append(_picture(path))
    except ImportError as error:
        package = "scipy" if suffix == ".wav" else "pillow"
        raise CheckpointError(
            f"{path} needs the package {package}, which is not installed."
        ) from error
    except UnicodeError as error:
        raise CheckpointError(f"{path} is not in UTF-8: save it again in that encoding.") from error
    except Exception as error:  # a decoder raises what it likes at a damaged file
        raise CheckpointError(f"Cannot read samples from {path}: {one_line(error)}.") from error


def _lines(path: Path) -> list[str]:
    is_wide = path.read_bytes()[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    text = path.read_text("utf-16" if is_wide else "utf-8-sig")
    if "\0" in text:
        raise UnicodeError
    if not (lines := [line for line in text.split("\n") if line.strip()]):
        raise ValueError("it has no text")
    return lines


def _picture(path: Path) -> Tensor:
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        return torch.from_numpy(np.array(ImageOps.exif_transpose(image).convert("RGB")))


def _sound(path: Path) -> tuple[Tensor, int]:
    from scipy.io import wavfile

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Chunk .* not understood")  # an editor's tags
        rate, data = wavfile.read(path)
    if not len(data):
        raise ValueError("it has no sound")
    sound = data.reshape(len(data), -1).mean(1)
    if data.dtype.kind != "f":
        sound = sound / 2.0 ** (8 * data.itemsize - 1) - (data.dtype.kind == "u")
    return torch.from_numpy(sound).float(), rate
