"""Which experts and which of the I channels a rank holds. No format has a say in it."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Place = tuple[int, int]  # (rank, size)

_UNIT = 32  # the largest group that a format fixes; others can be cut into smaller ones


def _checked(name: str, place: Any) -> Place:
    is_pair = isinstance(place, tuple | list) and len(place) == 2
    if not (is_pair and all(isinstance(number, int | np.integer) for number in place)):
        raise TypeError(f"shard: {name} must be two integers, (rank, size), got {place!r}")
    rank, size = map(int, place)
    if not 0 <= rank < size:
        raise ValueError(f"shard: {name} must be (rank, size) with 0 <= rank < size, got {place!r}")
    return rank, size


def _dealt(count: int, size: int, unit: int = 1) -> list[range]:
    """Near-equal runs of whole units, the longer ones first."""
    each, spare = divmod(-(-count // unit), size)
    edges = (min((rank * each + min(rank, spare)) * unit, count) for rank in range(size + 1))
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def expert_range(count: int, ep: Place | None) -> range:
    rank, size = (0, 1) if ep is None else _checked("ep", ep)
    return _dealt(count, size)[rank]


@dataclass(frozen=True)
class Channels:
    """Every rank's share of I. All are known to each, so that all store their scales alike."""

    shares: list[range]
    rank: int

    @staticmethod
    def of(inner: int, tp: Place | None) -> "Channels":
        rank, size = (0, 1) if tp is None else _checked("tp", tp)
        if size > inner:
            raise ValueError(f"shard: tp must have at most I={inner} ranks, got {size}")
        # With a smaller unit a share is one unit or an aligned pair, so it cuts no fixed group.
        unit = _UNIT
        while -(-inner // unit) < size:
            unit //= 2
        return Channels(_dealt(inner, size, unit), rank)

    @property
    def own(self) -> range:
        return self.shares[self.rank]

    def fc1_rows(self, gate_layout: str | None, rank: int | None = None) -> NDArray[np.intp]:
        share = self.shares[self.rank if rank is None else rank]
        if gate_layout == "interleaved":
            return np.arange(2 * share.start, 2 * share.stop)
        rows = np.arange(share.start, share.stop)
        return rows if gate_layout is None else np.concatenate([rows, rows + self.shares[-1].stop])
