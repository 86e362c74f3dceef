"""Files of tensors and plain values: written whole or not at all, and read without running code."""

import os
import pickle
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

PathLike = str | os.PathLike[str]


def write_atomically(contents: Any, path: PathLike) -> None:
    """Replace ``path`` in one step, so that a failure leaves any earlier file as it was."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    draft = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: PathLike, device: torch.device | str = "cpu") -> Any:
    """What :func:`write_atomically` wrote, with its tensors on ``device``."""
    with Path(path).open("rb") as file:
        try:
            return torch.load(file, map_location=device, weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            message = f"{path} is damaged or cut short, or is not a file that torchbnp wrote"
            raise ValueError(message) from error
