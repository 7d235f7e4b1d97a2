"""Immutable containers of arrays, which torch and JAX can look inside."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, cast

from . import frameworks


class Pytree:
    """The base of a frozen dataclass whose fields are arrays, pytrees or None, except `STATIC`."""

    STATIC: ClassVar[tuple[str, ...]]
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __post_init__(self) -> None:
        _register_with_loaded_frameworks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _register_with_loaded_frameworks()

    def to(self, device: Any) -> Self:
        """Return the same bytes on a device.

        Parameters
        ----------
        device : str or device
            "cpu", "cuda", "cuda:N" or the framework's own.

        Returns
        -------
        Self
            NumPy arrays become CuPy arrays on a GPU, and the reverse.
        """
        return map_arrays(lambda array: frameworks.of(array).to_device(array, device), self)

    @property
    def nbytes(self) -> int:
        """The memory that the arrays take."""
        return sum(child.nbytes for child in self._flatten()[0] if child is not None)

    @classmethod
    def _child_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name not in cls.STATIC]

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        children = [getattr(self, name) for name in self._child_names()]
        return children, tuple(getattr(self, name) for name in self.STATIC)

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], children: Iterable[Any]) -> Self:
        # Frameworks put placeholders in the leaves, so nothing is validated here.
        tree = object.__new__(cls)
        names = (*cls.STATIC, *cls._child_names())
        for name, value in zip(names, (*static, *children), strict=True):
            object.__setattr__(tree, name, value)
        return tree


def map_arrays[Tree](function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Call `function` on each array of a pytree, with its like in `others`, or on a lone array."""
    if not isinstance(tree, Pytree):
        return tree if tree is None else function(tree, *others)
    _register_with_loaded_frameworks()
    children, static = tree._flatten()
    likes = zip(children, *(cast(Pytree, other)._flatten()[0] for other in others), strict=True)
    return tree._unflatten(static, [map_arrays(function, *arrays) for arrays in likes])


def _register_with_jax(cls: type[Pytree]) -> None:
    sys.modules["jax"].tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)


def _register_with_torch(cls: type[Pytree]) -> None:
    from torch.utils import _pytree

    def flatten_with_keys(tree: Pytree) -> tuple[list[tuple[Any, Any]], Any]:
        children, static = tree._flatten()
        return list(zip(map(_pytree.GetAttrKey, cls._child_names()), children, strict=True)), static

    _pytree.register_pytree_node(
        cls,
        cls._flatten,
        lambda children, static: cls._unflatten(static, children),
        serialized_type_name=f"moekern.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


_PENDING = {"jax": _register_with_jax, "torch": _register_with_torch}


def _register_with_loaded_frameworks() -> None:
    if "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling():
        return
    for name in [name for name in tuple(_PENDING) if name in sys.modules]:
        if register := _PENDING.pop(name, None):
            for cls in Pytree.__subclasses__():
                register(cls)
