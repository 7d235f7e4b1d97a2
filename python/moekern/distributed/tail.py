"""The fused tail over a process group."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from .. import tail
from ..tail import Peers, Tail


def connect(
    row_bytes: int,
    group: dist.ProcessGroup | None = None,
    *,
    blocks: int = 64,
    timeout: float = 10.0,
) -> Peers:
    """Share buffers on the ranks' current GPUs through CUDA IPC. All ranks, on one host, call it.

    Parameters
    ----------
    row_bytes : int
        The most that a token's row will take.
    group : ProcessGroup, optional
    blocks, timeout
        As for `Peers`.

    Returns
    -------
    Peers
    """
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    own = torch.zeros(Peers.buffer_bytes(size, row_bytes, blocks), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    handles: list[Any] = [None] * size
    dist.all_gather_object(handles, (own.device.index, blocks, reduce_tensor(own)), group)
    if any(other != blocks for _, other, _ in handles):
        raise ValueError(
            f"connect: blocks must be the same on all ranks, got {[h[1] for h in handles]}"
        )
    buffers = []
    for other, (device, _, (rebuild, arguments)) in enumerate(handles):
        if device != own.device.index and not torch.cuda.can_device_access_peer(own.device, device):
            raise RuntimeError(f"connect: {own.device} has no peer access to cuda:{device}")
        # Opened on this rank's device, which maps it there and turns on peer access.
        named = inspect.signature(rebuild).bind(*arguments).arguments
        buffers.append(
            own if other == rank else rebuild(**named | {"storage_device": own.device.index})
        )
    dist.barrier(group)
    return Peers(buffers, rank, blocks=blocks, timeout=timeout)


def fused_tail(
    x: Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    topk_weights: Tensor | None = None,
    ids: Tensor | None = None,
    shared: Tensor | None = None,
    dtype: Any = None,
    **options: Any,
) -> Tail:
    """Run `moekern.fused_tail` with the group's all-reduce between its halves, on any device.

    Parameters
    ----------
    x, topk_weights, ids, shared, dtype, **options
        As for `moekern.fused_tail`, but without `peers`.
    group : ProcessGroup, optional

    Returns
    -------
    Tail
    """
    if "peers" in options:
        raise TypeError("fused_tail: with peers, call moekern.fused_tail")
    own = tail.fused_tail(x, topk_weights=topk_weights, ids=ids, shared=shared, dtype=dtype).total
    assert own is not None
    dist.all_reduce(own, group=group)
    return tail.fused_tail(own, **options)
