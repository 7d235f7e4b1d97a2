"""The router's formula."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..signatures import Array
from .formats import Floats, floats
from .layer import sigmoid


def _softmax(x: Floats) -> Floats:
    powers: Floats = np.exp(x - x.max(axis=1, keepdims=True))
    powers /= powers.sum(axis=1, keepdims=True)
    return powers


_SCORES: dict[str, Callable[[Floats], Floats]] = {
    "softmax": _softmax,
    "sigmoid": sigmoid,
    "sqrt_softplus": lambda x: np.sqrt(np.logaddexp(0, x)),
    "identity": lambda x: x,
}


def _best_first(keys: Floats, dropped: NDArray[np.bool_] | bool = False) -> NDArray[np.intp]:
    """Kept entries first, NaN first among them, and ties by index."""
    return np.lexsort((-keys, ~np.isnan(keys), np.broadcast_to(dropped, keys.shape)), axis=1)


@np.errstate(all="ignore")
def route(
    logits: Array,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Array | None = None,
    bias_on: str = "score",
    n_group: int = 1,
    topk_group: int = 1,
    group_score: str = "top2",
    scale: float = 1.0,
) -> tuple[Floats, NDArray[np.int32]]:
    """Choose each token's experts.

    Parameters
    ----------
    logits, top_k, score, renormalize, bias, bias_on, n_group, topk_group, group_score, scale
        As for `moekern.route`.

    Returns
    -------
    topk_weights : Floats
    topk_indices : NDArray[np.int32]
    """
    values = floats(logits)
    scores = _SCORES[score](values)
    by_logit = bias_on == "logit" or (bias is None and topk_group == n_group)
    keys = (values if by_logit else scores) + (0 if bias is None else floats(bias))

    size = keys.shape[1] // n_group
    groups = np.sort(keys.reshape(len(keys), n_group, size), axis=2)
    ranks = _best_first(groups[..., -2 if group_score == "top2" else -1 :].sum(axis=2)).argsort(
        axis=1
    )
    indices = _best_first(keys, np.repeat(ranks >= topk_group, size, axis=1))[:, :top_k]

    weights = np.take_along_axis(scores, indices, axis=1)
    if renormalize:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return weights * scale, indices.astype(np.int32)
