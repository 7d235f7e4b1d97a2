"""Moves NumPy test data to each framework and device."""

import dataclasses

import numpy as np

import moekern as mk
from moekern.frameworks import to_numpy
from moekern.pytree import Pytree


@dataclasses.dataclass(frozen=True)
class Front:
    framework: str
    device: str

    def __str__(self):
        return f"{self.framework}-{self.device}"

    def put(self, value):
        """Arrays, alone or inside tuples, dicts and pytrees. Anything else passes through."""
        if isinstance(value, tuple | list):
            return [self.put(item) for item in value]
        if isinstance(value, dict):
            return {key: self.put(item) for key, item in value.items()}
        if isinstance(value, Pytree):
            children, static = value._flatten()
            moved = value._unflatten(static, self.put(children))
            Pytree.__post_init__(moved)
            return moved
        return self._put_array(value) if isinstance(value, np.ndarray) else value

    def _put_array(self, array):
        if self.framework == "torch":
            import torch

            raw = torch.from_numpy(array.copy().view(f"int{8 * array.itemsize}"))
            return raw.view(getattr(torch, array.dtype.name)).to(self.device)
        if self.framework == "jax":
            import jax

            return jax.device_put(array, jax.devices(self.device)[0])
        if self.framework == "cupy":
            import cupy

            return cupy.asarray(array)
        return array

    def fused_moe(self, *arguments, **options):
        return to_numpy(mk.fused_moe(*self.put(arguments), **self.put(options)))

    def route(self, *arguments, **options):
        return [to_numpy(a) for a in mk.route(*self.put(arguments), **self.put(options))]


NUMPY, TORCH_CUDA = Front("numpy", "cpu"), Front("torch", "cuda")
ALL = [
    NUMPY,
    Front("torch", "cpu"),
    Front("jax", "cpu"),
    TORCH_CUDA,
    Front("jax", "cuda"),
    Front("cupy", "cuda"),
]
