"""The fused tail's formula."""

import numpy as np

from ..frameworks import to_numpy
from ..signatures import Array
from .formats import Floats, floats


def fused_tail(
    x: Array,
    *,
    topk_weights: Array | None = None,
    ids: Array | None = None,
    shared: Array | None = None,
    residual: Array | None = None,
    gamma: Array | None = None,
    eps: float = 1e-6,
    gamma_offset: float = 0.0,
) -> tuple[Floats, Floats, Floats]:
    """Run one rank's tail, with nothing rounded.

    Parameters
    ----------
    x, topk_weights, ids, shared, residual, gamma, eps, gamma_offset
        As for `moekern.fused_tail`.

    Returns
    -------
    total : Floats
    residual : Floats
    norm : Floats
    """
    total = floats(x)
    if topk_weights is not None:
        total = total * floats(topk_weights)[..., None]
    if ids is not None:
        total = np.where(to_numpy(ids)[..., None] >= 0, total, 0)
    total = total.sum(axis=1) if total.ndim == 3 else total
    total = total if shared is None else total + floats(shared)
    added = total if residual is None else total + floats(residual)
    if gamma is None:
        return total, added, added
    rms = np.sqrt((added**2).mean(axis=1, keepdims=True) + eps)
    return total, added, added / rms * (floats(gamma) + gamma_offset)
