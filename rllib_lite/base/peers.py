"""`Peers`: a learner's place among a run's learners, and what they can exchange.

Each exchange is collective: every learner must make the same ones in the same order, or the others
wait for it until their deadline. `workers/meeting.py` makes the `Peers` of several learners.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Peers:
    """This learner's place among the data-parallel learners. By default it is alone."""

    rank: int = 0
    size: int = 1
    """The number of learners, including this one."""
    all_reduce: Callable[[Tensor], object] = lambda tensor: None
    """The all-reduce: replaces a tensor, in place, by its sum over all learners."""
    mesh: DeviceMesh | None = None
    """What the model is sharded over. None if each learner holds all of it."""

    def max_over_ranks(self, count: int) -> int:
        """The largest `count` of any learner that shares a sharded model with this one.

        Such learners fetch weights from each other in every pass through the model, so each must
        make as many passes as the busiest.
        """
        if self.mesh is None:
            return count
        return int(self._gathered(torch.tensor([count])).max())

    def gather(self, value: bytes) -> list[bytes]:
        """The `value` of each sharded learner, in rank order. All must be equally long."""
        values = self._gathered(torch.tensor(list(value)))
        return [bytes(row) for row in values.tolist()]

    def _gathered(self, vector: Tensor) -> Tensor:
        """Each learner's `vector`, as [learners, length]."""
        assert self.mesh is not None
        rows = vector.new_zeros(self.size, len(vector), device=self.mesh.device_type)
        rows[self.rank] = vector
        self.all_reduce(rows)
        return rows


ALONE = Peers()
"""The peers of a run's only learner, and of any code that is no learner."""
