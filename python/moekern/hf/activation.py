"""Finds the activation of a transformers experts module by trying its function."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._core import ActivationType
from ..reference.layer import activate

type Found = tuple[ActivationType, dict[str, float]]


def gate_layout(module: Any) -> str | None:
    if not module.has_gate:
        return None
    return "gate_up" if module.is_concatenated else "interleaved"


def _candidates(module: Any) -> Iterator[Found]:
    def setting(name: str, owner: Any, *attributes: str) -> dict[str, float]:
        values = (getattr(owner, attribute, None) for attribute in attributes)
        return next(({name: float(v)} for v in values if isinstance(v, int | float)), {})

    # A clamp goes first, since one beyond the probe's range would look like none.
    if module.has_gate and (limit := setting("limit", module, "limit", "swiglu_limit")):
        yield ActivationType.SwigluBias, limit
        yield ActivationType.SwigluStep, limit
    for activation in ActivationType:
        if activation.is_gated == module.has_gate and activation != ActivationType.InvalidType:
            yield activation, {}
    if module.has_gate:
        alpha = setting("alpha", module, "alpha", "swiglu_alpha")
        yield ActivationType.SwigluBias, {"alpha": 1.702, "beta": 1.0} | alpha | limit
        gate_cap = setting("alpha", module.config, "mlp_gate_softcap")
        yield ActivationType.Situ, gate_cap | setting("beta", module.config, "mlp_up_softcap")


def identify(module: Any, inner: int, device: torch.device) -> Found:
    """Neither the config nor the class name can be trusted."""
    columns = inner * (2 if module.has_gate else 1)
    # From where the two forms of GELU differ to far beyond any clamp.
    spreads = np.repeat([0.5, 2, 8, 64, 1024], -(-64 // columns))[:, None]
    normal = np.random.default_rng(0).standard_normal((len(spreads), columns))
    probe = (normal * spreads).astype("float32")
    function = module._apply_gate if module.has_gate else module.act_fn
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        seen = function(torch.tensor(probe, device=device)).double().cpu().numpy()
    for activation, parameters in _candidates(module):
        expected = activate(probe.astype("float64"), activation, gate_layout(module), **parameters)
        if np.allclose(seen, expected, rtol=1e-5, atol=1e-6 * spreads**2):
            return activation, parameters
    raise NotImplementedError(
        f"moekern has no activation that matches that of {type(module).__name__}"
    )
