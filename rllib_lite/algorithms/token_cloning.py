"""Behaviour cloning for a language model, also known as supervised fine-tuning.

`algorithm.type: bc` selects this class when the policy is a language model. It minimises the
negative log-likelihood of the tokens of the examples' answers.
"""

from collections.abc import Iterator
from typing import Protocol

from rllib_lite.algorithms.backend import Descent
from rllib_lite.algorithms.learner import Learner, mean_terms
from rllib_lite.algorithms.samples import Columns, Prediction
from rllib_lite.algorithms.sharded_adam import adam_for
from rllib_lite.config.sections.algorithms import BCSettings
from rllib_lite.data.batch import Batch

_MAX_GRAD_NORM = 1.0


class Conversations(Protocol):
    """The experience of an offline run of a language model."""

    def minibatches(self) -> Iterator[Batch]:
        """This iteration's examples, in a batch for each update."""

    def held_out(self) -> Iterator[Batch]:
        """The examples that are never trained on."""


class _NegativeLogLikelihood:
    needs_entropy_gradient = False

    def __call__(self, prediction: Prediction, columns: Columns) -> Columns:
        return {"loss": -prediction.log_probs}


class TokenCloning:
    """One step of Adam on each minibatch of example conversations."""

    Settings = BCSettings

    def __init__(self, settings: BCSettings, learner: Learner) -> None:
        self.settings = settings
        self.learner = learner
        self.optimizer = adam_for(learner.policy)

    def update(self, experience: Conversations, iteration: int) -> dict[str, float]:
        """Train on this iteration's minibatches, and then measure the held-out loss."""
        learner = self.learner
        loss = _NegativeLogLikelihood()
        rules = Descent(
            size=None, epochs=1, rate=self.settings.learning_rate, max_grad_norm=_MAX_GRAD_NORM
        )
        history = []
        for batch in experience.minibatches():
            history += learner.descend(loss, learner.prepare(batch), self.optimizer, rules)
        return mean_terms(history) | self._held_out_loss(experience) | {"updates": len(history)}

    def _held_out_loss(self, experience: Conversations) -> dict[str, float]:
        """The mean loss of a held-out token as a metric, or no metric if none is held out."""
        learner = self.learner
        log_probs = [learner.log_probs(learner.prepare(batch)) for batch in experience.held_out()]
        if not log_probs:
            return {}
        total = sum(float(batch_log_probs.sum()) for batch_log_probs in log_probs)
        tokens = sum(len(batch_log_probs) for batch_log_probs in log_probs)
        return {"held_out_loss": -total / tokens}
