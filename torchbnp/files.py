"""Files of tensors and plain values: written whole or not at all, and read without running code."""

import os
import pickle
import shutil
import zipfile
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

import torch

PathLike = str | os.PathLike[str]

_UNREADABLE = (
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    ValueError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
)


def write_atomically(contents: Any, path: PathLike) -> None:
    """Replace ``path`` in one step, so that a failure leaves any earlier file as it was."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"cannot write {path}: it exists, and is not a file")
    draft = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        if foreign := torch.serialization.get_unsafe_globals_in_checkpoint(draft):
            raise TypeError(
                f"cannot write {path}: only tensors and plain values can be read back safely, "
                f"not {', '.join(sorted(foreign))}"
            )
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: PathLike, device: torch.device | str = "cpu") -> Any:
    """What :func:`write_atomically` wrote, with its tensors on ``device``."""
    with Path(path).open("rb") as file:
        try:
            _verify_checksums(file)
            return torch.load(file, map_location=device, weights_only=True)
        except torch.OutOfMemoryError:
            raise
        except _UNREADABLE as error:
            message = f"{path} is damaged or cut short, or is not a file that torchbnp wrote"
            raise ValueError(message) from error


def _verify_checksums(file: BinaryIO) -> None:
    """Torch writes them, unless ``set_crc32_options`` is off, but never looks at them."""
    with zipfile.ZipFile(file) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {name} is wrong")
    file.seek(0)
