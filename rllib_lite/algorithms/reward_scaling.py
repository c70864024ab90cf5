"""Scaling rewards by the spread of the discounted return (Engstrom et al., 2020)."""

import torch
from torch import Tensor

from rllib_lite.algorithms.advantages import discounted_sums
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End
from rllib_lite.policies.moments import LIMIT, RunningMoments


class RewardScaler:
    """Lives in the learner, so one set of moments serves all collectors and batches stay raw."""

    def __init__(self, gamma: float, device: torch.device) -> None:
        self._gamma = gamma
        self._moments = RunningMoments().to(device)
        self._open: dict[int, float] = {}
        """The discounted return so far of each episode that the last batch cut."""

    def scale(self, batch: Batch) -> Tensor:
        """Take in the batch and return its scaled rewards, [steps]."""
        rewards, offsets = batch.steps["reward"], batch.offsets
        ids = batch.rows["episode_id"].tolist()
        seeded = rewards.double()
        carried = seeded.new_tensor([self._open.get(episode, 0.0) for episode in ids])
        seeded[offsets[:-1]] += self._gamma * carried
        mirrored = (batch.num_steps - offsets).flip(0)
        returns = discounted_sums(seeded.flip(0), self._gamma, mirrored).flip(0)
        ends = zip(ids, returns[offsets[1:] - 1].tolist(), batch.rows["end"].tolist(), strict=True)
        self._open = {episode: last for episode, last, end in ends if end == End.CUT}
        self._moments.update(returns)
        return (rewards / self._moments.std).clamp(-LIMIT, LIMIT).float()

    def state_dict(self) -> dict[str, Tensor]:
        return {
            **self._moments.state_dict(),
            "open_ids": torch.tensor(list(self._open), dtype=torch.int64),
            "open_returns": torch.tensor(list(self._open.values()), dtype=torch.float64),
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._moments.load_state_dict({name: state[name] for name in self._moments.state_dict()})
        ids, returns = state["open_ids"].tolist(), state["open_returns"].tolist()
        self._open = dict(zip(ids, returns, strict=True))
