"""Turns Python options into the plain types that the ops take. C++ checks their values."""

from typing import Any

import numpy as np

from . import frameworks
from .signatures import Array


def text(name: str, value: str | None) -> str:
    if value is not None and not (isinstance(value, str) and value.isidentifier()):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be a name, got {value!r}")
    return value or ""


def type_name(dtype: Any) -> str:
    """The same in every framework."""
    return str(dtype).removeprefix("torch.")


def dtype(name: str, value: Any) -> str:
    """The name of a floating-point type of any framework."""
    text = type_name(getattr(value, "__name__", value))
    if text not in ("bfloat16", "float16", "float32"):
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {value!r}")
    return text


def integer(name: str, value: Any) -> int:
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)


def size(name: str, value: int | None) -> int:
    """0 asks the op for the size that the format or the shapes imply."""
    if value == 0:
        raise ValueError(f"{name} must not be 0")
    return 0 if value is None else integer(name, value)


def per_expert(value: Any, like: Array) -> Array | None:
    """As float32 beside `like`. A single number stands for each of its matrices."""
    if value is None:
        return None
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return frameworks.of(like).floats(value, like, shape or like.shape[:1])
