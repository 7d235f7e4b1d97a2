"""What follows a layer, in one kernel: combine, all-reduce, residual, RMSNorm and quantization."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

from . import _core, frameworks, options
from ._core import ScaleLayout
from .quantization import Codes
from .signatures import FUSED_TAIL, MAX_PEERS, TAIL_OUTPUTS, Array, Attributes


class Tail(NamedTuple):
    """The results of `fused_tail`, each None unless it was asked for.

    Attributes
    ----------
    total : array
        `[T, H]`: the sum over rows, the shared expert and the ranks.
    residual : array
        That plus the residual.
    norm : array
        Its RMSNorm.
    codes : Codes
        The last of these steps, quantized.
    """

    total: Array | None
    residual: Array | None
    norm: Array | None
    codes: Codes | None


class Peers:
    """GPU memory through which ranks add their rows. It serves one call at a time.

    `moekern.distributed.connect` makes one for a process group.

    Parameters
    ----------
    buffers : sequence of torch.Tensor
        One for each rank, in order, that this rank's GPU can write to: uint8 `[buffer_bytes(...)]`,
        all zeroed before any rank's first call.
    rank : int
    blocks : int
        Of the kernel, the same on all ranks. Ranks that share a GPU must all fit it at once.
    timeout : float
        Seconds to wait for another rank.
    """

    def __init__(
        self, buffers: Sequence[Array], rank: int, *, blocks: int = 64, timeout: float = 10.0
    ) -> None:
        if not 0 <= options.integer("Peers: rank", rank) < len(buffers) <= MAX_PEERS:
            raise ValueError(
                f"Peers: need 1 to {MAX_PEERS} buffers, one of rank {rank}, got {len(buffers)}"
            )
        for buffer in buffers:
            if not (
                getattr(buffer, "is_cuda", False)
                and buffer.is_contiguous()
                and buffer.nbytes == buffers[0].nbytes
            ):
                raise ValueError("Peers: buffers must be contiguous CUDA tensors of one size")
        self._buffers, self._own = tuple(buffers), buffers[rank]
        addresses = [buffer.data_ptr() for buffer in buffers] + [0] * (MAX_PEERS - len(buffers))
        sizes = len(buffers), rank, buffers[0].nbytes, options.integer("Peers: blocks", blocks)
        self._attributes: Attributes = (*addresses, *sizes, float(timeout))

    @staticmethod
    def buffer_bytes(ranks: int, row_bytes: int, blocks: int = 64) -> int:
        """Return the size of each buffer, which serves any number of tokens.

        Parameters
        ----------
        ranks : int
        row_bytes : int
            The most that a token's row will take.
        blocks : int
            As for `Peers`.

        Returns
        -------
        int
        """
        return cast("int", _core.call("peer_buffer_bytes", [ranks, blocks, row_bytes]))

    def check(self) -> None:
        """Wait for the current stream, and raise if a call has failed. Its results are then NaN."""
        status = self._own.flatten()[0].item()
        if status:
            cause = (
                "a rank did not arrive in time"
                if status == 1
                else "ranks disagreed on T, H or the dtype"
            )
            raise RuntimeError(f"fused_tail: {cause}; these Peers cannot be used again")


_ALONE = (*[0] * MAX_PEERS, 1, 0, 0, 0, 0.0)


def fused_tail(
    x: Array,
    *,
    topk_weights: Array | None = None,
    ids: Array | None = None,
    shared: Array | None = None,
    peers: Peers | None = None,
    residual: Array | None = None,
    gamma: Array | None = None,
    eps: float = 1e-6,
    gamma_offset: float = 0.0,
    format: str | None = None,
    group_size: int | None = None,
    scale_rule: str = "floor",
    scale_layout: ScaleLayout = ScaleLayout.LINEAR,
    global_scale: Array | float | None = None,
    per_token: bool = False,
    dtype: Any = None,
    outputs: Collection[str] | None = None,
) -> Tail:
    """Add up a layer's rows, then optionally the ranks' and a residual; normalise; quantize.

    Parameters
    ----------
    x : array
        `[T, H]`, or `[T, k, H]` to add up. H is at most 16384.
    topk_weights, ids : array, optional
        `[T, k]`: each row's weight, and an int32 that is negative for rows to skip.
    shared : array, optional
        `[T, H]`, added on every rank.
    peers : Peers, optional
    residual : array, optional
        `[T, H]`.
    gamma : array, optional
        `[H]`, for RMSNorm: `r / sqrt(mean(r ** 2) + eps) * (gamma + gamma_offset)`.
    eps, gamma_offset : float
    format : str, optional
        A floating-point format of `encode`. "nvfp4" needs `global_scale` or `per_token`.
    group_size, scale_rule, scale_layout, global_scale, per_token
        As for `encode`.
    dtype : dtype or str, optional
        What each step rounds to; by default that of x.
    outputs : collection of str, optional
        Among "total", "residual" and "norm". By default the new residual, and the last step.

    Returns
    -------
    Tail
    """
    framework = frameworks.of(x, "fused_tail: x")
    if outputs is None:
        last = "norm" if gamma is not None else "residual" if residual is not None else "total"
        outputs = ["residual"] * (residual is not None) + [last] * (format is None)
    if not set(outputs) <= set(TAIL_OUTPUTS):
        raise ValueError(f"fused_tail: outputs must be among {TAIL_OUTPUTS}, got {outputs!r}")
    if not (peers is None or isinstance(peers, Peers)):
        raise TypeError(f"fused_tail: peers must be Peers, got {type(peers).__name__}")
    chosen = (group_size, scale_rule, scale_layout, per_token) != (
        None,
        "floor",
        ScaleLayout.LINEAR,
        False,
    )
    if format is None and (chosen or global_scale is not None):
        raise ValueError("fused_tail: a quantizer's options cannot be used without a format")
    type_name = options.dtype("fused_tail: dtype", x.dtype if dtype is None else dtype)
    given = None if global_scale is None else framework.floats(global_scale, x, (1,))
    attributes = (
        *(type_name, float(eps), float(gamma_offset)),
        *(options.text("format", format), options.size("group_size", group_size), 1, 1),
        *(
            int(per_token),
            options.text("scale_rule", scale_rule),
            options.integer("scale_layout", scale_layout),
        ),
        *(_ALONE if peers is None else peers._attributes),
        *(int(name in outputs) for name in TAIL_OUTPUTS),
    )
    arrays = x, topk_weights, ids, shared, residual, gamma, given
    results: Any = frameworks.run(FUSED_TAIL, arrays, attributes)
    codes = None
    if format is not None:
        factor = results[6] if given is None else given
        codes = Codes(
            format,
            results[3][0],
            results[4][0],
            global_scale=None if factor is None else factor[0, ...],
            columns=x.shape[-1],
            scale_layout=scale_layout,
            dtype=type_name,
        )
    return Tail(results[0], results[1], results[2], codes)
