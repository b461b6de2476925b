"""Carries a function's result or error to other ranks, as data that can't run code."""

import io
import pickle
import sys
import traceback
from collections import Counter, OrderedDict
from pathlib import Path, PurePath
from typing import Any, NoReturn, TypedDict

import numpy as np
import torch

from lightning_resilience._util import serialization
from lightning_resilience._util.console import redact

LARGEST_RESULT = 256 * 2**20
_LONGEST_TEXT = 20_000
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (OrderedDict, Counter, torch.Size)}
_ADVICE = "Return plain data, tensors, arrays or paths. Write anything else to a file, and return its path."


class _Writer(pickle.Pickler):
    """Pickles tensors, arrays and paths as plain data, and refuses other classes."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray) and value.nbytes > LARGEST_RESULT:
            raise _too_large()
        if serialization.is_ordinary(value):
            return "tensor", serialization.pack(value)
        if (type(value) is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            file = io.BytesIO()
            np.save(file, value)
            return "array" if isinstance(value, np.ndarray) else "scalar", file.getvalue()
        if isinstance(value, PurePath):
            return "path", str(value)
        if type(value) in _CONTAINERS.values():
            return type(value).__name__, dict(value) if isinstance(value, dict) else list(value)
        return None

    def reducer_override(self, value: Any) -> NoReturn:
        raise TypeError(f"The result holds a {type(value).__name__}, which can't be sent to other ranks. {_ADVICE}")


class _Reader(serialization.PlainUnpickler):
    """Turns that data back."""

    def persistent_load(self, reference: Any) -> Any:
        kind, contents = reference
        if kind in ("array", "scalar"):
            array = np.load(io.BytesIO(contents))
            return array if kind == "array" else array[()]
        return (
            serialization.unpack(contents)
            if kind == "tensor"
            else Path(contents)
            if kind == "path"
            else _CONTAINERS[kind](contents)
        )


def _too_large() -> ValueError:
    return ValueError(f"The result is over {LARGEST_RESULT >> 20} MB. Write it to a file, and return its path.")


def encode_result(result: object) -> bytes:
    file = io.BytesIO()
    _Writer(file, protocol=5).dump(result)
    if file.tell() > LARGEST_RESULT:
        raise _too_large()
    return file.getvalue()


def decode_result(data: bytes) -> Any:
    return _Reader(io.BytesIO(data)).load()


class RelayedError(TypedDict):
    """An exception as JSON data."""

    classes: list[list[str]]
    message: str
    traceback: str


def encode_error(error: BaseException) -> RelayedError:
    classes = [[kind.__module__, kind.__qualname__] for kind in type(error).__mro__]
    text = "".join(traceback.format_exception(error))[-_LONGEST_TEXT:]
    return {"classes": classes, "message": redact(str(error)[:_LONGEST_TEXT]), "traceback": redact(text)}


def decode_error(record: RelayedError, rank: int) -> BaseException:
    """An error that the same `except` catches on every rank. Nothing is imported, and no constructor is run."""
    text = f"{record['message']}\n\nRank {rank} raised this:\n{record['traceback']}"
    members = {"__str__": lambda _: text, "__repr__": lambda _: repr(text), "relayed_from_rank": rank}
    for module, name in record["classes"]:
        original = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if isinstance(original, type) and issubclass(original, Exception):
            try:
                kind: Any = type(name, (original,), {"__module__": module, **members})
                builtin: Any = next(base for base in original.__mro__ if base.__module__ == "builtins")
                error: BaseException = builtin.__new__(kind)
            except TypeError:  # it can't be subclassed, or built without its arguments
                continue
            error.args = (text,)
            return error
    fallback: BaseException = type("RuntimeError", (RuntimeError,), members)(text)
    return fallback
