"""A layer whose experts are divided between a GPU and the CPU. It needs torch."""

import operator
import re
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from . import options
from .experts import Experts
from .interchange import as_torch
from .layer import fused_moe
from .pytree import map_arrays

__all__ = ["SplitExperts"]

_STREAMED_BYTES = 64 << 20  # in each wave
_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def budget_bytes(budget: int | str) -> int:
    if isinstance(budget, int | np.integer) and budget >= 0:
        return int(budget)
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]+)\s*", str(budget).lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(f'gpu_budget must be bytes, or a size such as "8GiB", got {budget!r}')
    return int(float(match[1]) * _UNITS[match[2]])


class SplitExperts:
    """Keeps some experts on the GPU, and runs the rest on the CPU at the same time.

    Call it as `layer(x, topk_weights, topk_indices)`, with tensors on `device`.

    Parameters
    ----------
    experts : Experts
        On the CPU, where they all stay: the GPU holds copies. At first those are of the lowest ids.
    gpu_budget : int or str
        The GPU memory for weights, in bytes or as in "8GiB".
    device : str or torch.device
    stream_from : int, optional
        From this many tokens on, the CPU's experts are sent through the GPU in waves. That is
        faster for a long prefill, but gives a token other bits than a short batch does.

    Attributes
    ----------
    capacity : int
        How many experts fit the budget.
    counts : numpy.ndarray
        int64 `[E]`: the slots that chose each expert, in calls with any expert on the CPU. It may
        be changed in place, to reset or decay it.
    """

    def __init__(
        self,
        experts: Experts,
        gpu_budget: int | str,
        *,
        device: str | torch.device = "cuda",
        stream_from: int | None = None,
    ) -> None:
        if not isinstance(experts, Experts):
            raise TypeError(
                f"SplitExperts: experts must be an Experts, got {type(experts).__name__}"
            )
        if experts.expert_map is not None:
            raise ValueError(
                "SplitExperts: experts must have no expert_map, which shard(ep=) gives them"
            )
        self.experts = map_arrays(_on_host, experts)
        self.stream_from = options.size("SplitExperts: stream_from", stream_from) or None
        count = experts.fc2.shape[0]
        self._expert_bytes = max(experts.nbytes // max(count, 1), 1)
        self.capacity = min(budget_bytes(gpu_budget) // self._expert_bytes, count)
        self.counts = np.zeros(count, np.int64)
        self.device = torch.empty(0, device=device).device
        self._pinned = self.device.type == "cuda"
        with torch.inference_mode(False):  # `place` writes into them, in either mode
            self._resident = map_arrays(
                lambda a: a.new_empty((self.capacity, *a.shape[1:]), device=self.device),
                self.experts,
            )
        self._slot_of: dict[int, int] = {}
        self.place(range(self.capacity))

    def __repr__(self) -> str:
        return f"{self.experts!r} with {len(self._slot_of)} of {len(self.counts)} on {self.device}"

    @property
    def placement(self) -> list[int]:
        """The experts that are on the GPU."""
        return sorted(self._slot_of)

    def place(self, ids: Iterable[int]) -> None:
        """Put these experts on the GPU, and no others. Those already there are not copied again.

        Parameters
        ----------
        ids : iterable of int
            At most `capacity` of them.
        """
        wanted = set(map(operator.index, ids))
        if len(wanted) > self.capacity or not wanted <= set(range(len(self.counts))):
            raise ValueError(
                f"place: ids must be at most {self.capacity} experts from 0 to "
                f"{len(self.counts) - 1}, got {sorted(wanted)}"
            )
        # Evicted first, so that an interrupted move leaves a layer that is still right.
        slot_of = {index: slot for index, slot in self._slot_of.items() if index in wanted}
        self._publish(slot_of)
        free = sorted(set(range(self.capacity)) - set(slot_of.values()))
        arrivals = dict(zip(sorted(wanted - set(slot_of)), free, strict=False))

        def copy(resident: Tensor, source: Tensor) -> None:
            for index, slot in arrivals.items():
                resident[slot].copy_(source[index])

        map_arrays(copy, self._resident, self.experts)
        self._publish(slot_of | arrivals)

    def rebalance(self) -> None:
        """Put the experts with the highest `counts` on the GPU. A tie moves nothing."""
        on_cpu = self._cpu_ids.numpy()[:-1] >= 0
        self.place(np.lexsort((on_cpu, -self.counts))[: self.capacity])

    def __call__(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_indices: Tensor,
        *,
        activation_quant: str | None = None,
    ) -> Tensor:
        """Run the layer.

        Parameters
        ----------
        x, topk_weights, topk_indices, activation_quant
            As for `fused_moe`.

        Returns
        -------
        Tensor
        """

        def on_gpu(experts: Experts, slots: Tensor) -> Tensor:
            return fused_moe(  # type: ignore[no-any-return]
                x,
                experts,
                topk_weights,
                topk_indices,
                activation_quant=activation_quant,
                expert_map=slots,
            )

        if not (isinstance(x, Tensor) and getattr(topk_indices, "dtype", None) == torch.int32):
            raise TypeError("SplitExperts: x must be a tensor and topk_indices an int32 tensor")
        count = len(self.counts)
        if len(self._slot_of) == count:
            return on_gpu(self._resident, self._slots)

        streams = self.stream_from is not None and len(x) >= self.stream_from
        ids, *inputs = (
            tensor.detach().to("cpu", non_blocking=True)
            for tensor in ((topk_indices,) if streams else (topk_indices, x, topk_weights))
        )
        # The GPU's half is launched while the copies travel, and only they are waited for.
        copied = torch.cuda.current_stream(self.device).record_event() if self._pinned else None
        y = on_gpu(self._resident, self._slots)
        if copied:
            copied.synchronize()

        if streams:
            total = y.float()
            for wave, slots in self._waves():
                total += on_gpu(wave, slots)
            y = total.to(y.dtype)
        else:
            host_x, host_weights = inputs
            rest = fused_moe(
                host_x,
                self.experts,
                host_weights,
                ids,
                activation_quant=activation_quant,
                expert_map=self._cpu_ids,
                out=torch.empty_like(host_x, pin_memory=self._pinned),
            )
            y.add_(rest.to(self.device, non_blocking=True))
        # Last, while the result travels.
        chosen = np.minimum(ids.numpy().view(np.uint32), count)
        self.counts += np.bincount(chosen.ravel(), minlength=count + 1)[:count]
        return y

    def _table(self, slot_of: dict[int, int]) -> Tensor:
        """From ids to slots, or to -1. The extra entry keeps it from being empty."""
        table = np.full(len(self.counts) + 1, -1, np.int32)
        table[list(slot_of)] = list(slot_of.values())
        return torch.from_numpy(table)

    def _publish(self, slot_of: dict[int, int]) -> None:
        slots = self._table(slot_of).to(self.device)
        cpu_ids = self._table({i: i for i in range(len(self.counts)) if i not in slot_of})
        self._slot_of, self._slots, self._cpu_ids = slot_of, slots, cpu_ids

    def _waves(self) -> Iterable[tuple[Experts, Tensor]]:
        """The CPU's experts, on the GPU. One wave is gathered while the one before it travels."""
        ids = np.flatnonzero(self._cpu_ids.numpy() >= 0)
        size = max(_STREAMED_BYTES // self._expert_bytes, 1)
        for wave in np.split(ids, range(size, len(ids), size)):
            staged = self._stage(torch.from_numpy(wave))
            table = self._table({int(index): slot for slot, index in enumerate(wave)})
            # This copy waits for the wave before, so pinned memory does not pile up.
            slots = table.to(self.device)
            yield map_arrays(lambda a: a.to(self.device, non_blocking=True), staged), slots

    def _stage(self, ids: Tensor) -> Experts:
        def gather(source: Tensor) -> Tensor:
            staged = source.new_empty((len(ids), *source.shape[1:]), pin_memory=self._pinned)
            return torch.index_select(source, 0, ids, out=staged)

        return map_arrays(gather, self.experts)


def _on_host(array: object) -> Tensor:
    if not (isinstance(array, np.ndarray) or (isinstance(array, Tensor) and array.is_cpu)):
        raise ValueError("SplitExperts: experts must be NumPy or torch arrays on the CPU")
    return as_torch(array).detach()  # type: ignore[no-any-return]
