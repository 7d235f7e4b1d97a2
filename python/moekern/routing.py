"""Top-k routing."""

from . import frameworks, options
from .signatures import ROUTE, Array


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
    routing_replay_out: Array | None = None,
) -> tuple[Array, Array]:
    """Choose each token's experts, best first. Ties go to the lowest index.

    Parameters
    ----------
    logits : array
        bfloat16, float16 or float32 `[T, E]`.
    top_k : int
    score : str
        "softmax", "sigmoid", "sqrt_softplus" or "identity". A weight is the expert's score.
    renormalize : bool
        Divide the chosen scores by their sum.
    bias : array, optional
        `[E]`. It changes which experts are chosen, but not their weights.
    bias_on : str
        Rank by "score" plus bias, or by "logit" plus bias.
    n_group, topk_group : int
        Split the experts into `n_group` equal ranges, and choose among the best `topk_group`.
    group_score : str
        Rank a group by the sum of its best two experts, "top2", or by its best, "max".
    scale : float
        Multiplies the weights.
    routing_replay_out : array, optional
        int16 `[at least T, top_k]`. Its first T rows receive a copy of the indices.

    Returns
    -------
    topk_weights : Array
        float32 `[T, top_k]`.
    topk_indices : Array
        int32 `[T, top_k]`, distinct within a row whatever the logits hold.
    """
    attributes = (
        options.integer("route: top_k", top_k),
        options.text("route: score", score),
        int(renormalize),
        options.text("route: bias_on", bias_on),
        options.integer("route: n_group", n_group),
        options.integer("route: topk_group", topk_group),
        options.text("route: group_score", group_score),
        float(scale),
    )
    given = () if routing_replay_out is None else (None, None, routing_replay_out)
    weights, indices, _ = frameworks.run(ROUTE, (logits, bias), attributes, given)
    return weights, indices
