"""Behaviour cloning for a language model: make the examples' answers as likely as can be."""

from collections.abc import Iterator
from typing import Protocol

from rllib_lite.algorithms.backend import Descent
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.samples import Columns, Prediction
from rllib_lite.config.sections.algorithms import BCSettings
from rllib_lite.data.batch import Batch

_MAX_GRAD_NORM = 1.0


class Conversations(Protocol):
    def minibatches(self) -> Iterator[Batch]:
        """This iteration's, one for each update."""

    def held_out(self) -> Iterator[Batch]: ...


class _Surprise:
    needs_entropy_gradient = False

    def __call__(self, prediction: Prediction, columns: Columns) -> Columns:
        return {"loss": -prediction.log_probs}


class TokenCloning:
    Settings = BCSettings

    def __init__(self, settings: BCSettings, learner: Learner) -> None:
        self.settings, self.learner = settings, learner
        self.optimizer = FlatAdam(learner.policy)

    def update(self, experience: Conversations, iteration: int) -> dict[str, float]:
        learner, rules = self.learner, Descent(None, 1, self.settings.learning_rate, _MAX_GRAD_NORM)
        history = [
            terms
            for batch in experience.minibatches()
            for terms in learner.descend(_Surprise(), learner.prepare(batch), self.optimizer, rules)
        ]
        metrics = {name: sum(own[name] for own in history) / len(history) for name in history[0]}
        if held_out := [learner.log_probs(learner.prepare(own)) for own in experience.held_out()]:
            total = sum(float(own.sum()) for own in held_out)
            metrics["held_out_loss"] = -total / sum(map(len, held_out))
        return metrics | {"updates": len(history)}
