"""Finds a pretrained model's files, in a folder or on the Hugging Face hub."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import huggingface_hub

T = TypeVar("T")


def _one_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def load(model: str, name: str, read: Callable[[str], T]) -> T:
    """Reads file `name` of a folder or a hub repository, or exits with a one-line message."""
    if Path(model).is_dir():
        path = str(Path(model) / name)
    else:
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        try:
            path = huggingface_hub.hf_hub_download(model, name)
        except Exception as error:  # Its HTTP client's errors share no base class with its own.
            raise SystemExit(f"cannot download {name} of {model}: {_one_line(error)}") from None
    try:
        return read(path)
    except Exception as error:  # The readers raise plain Exception too.
        raise SystemExit(
            f"cannot read {path}: {type(error).__name__}: {_one_line(error)}"
        ) from None
