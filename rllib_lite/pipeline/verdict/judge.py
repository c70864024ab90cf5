"""Compares a trained policy with references that play the same evaluation episodes.

The references are the run's first weights, random actions and the user's baseline. pairing.py has
the statistics of the comparison. A competitive run has played against them in its evaluation.
"""

import dataclasses
import logging
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from rllib_lite.agents.stand_ins import Reference, Rule
from rllib_lite.arguments.placeholders import comparable
from rllib_lite.config import Config
from rllib_lite.errors import EnvError, InputError, in_brief
from rllib_lite.pipeline.evaluation import Plan, Scorer
from rllib_lite.pipeline.identity import fingerprint
from rllib_lite.pipeline.stopping import why_unscored
from rllib_lite.pipeline.verdict.pairing import compare_scores, head_to_head, read_scores
from rllib_lite.storage import Storage, file_in
from rllib_lite.storage.layout import reference_name
from rllib_lite.storage.records import Compared, Evaluation, File, Verdict
from rllib_lite.workers.agents import agent_for

_log = logging.getLogger(__name__)
_EPISODES_CHECKED = 5
"""How many episodes a rule plays again, to check that its stored results still hold."""


class Judge:
    """Plays references, and compares an evaluation with them.

    A reference's results are stored in a file that is named after all that decides them. So they
    are played once, for the run's end, any later end and `evaluate` alike.

    Args:
        config: The run's settings.
        storage: Where the results are stored.
        scorer: Plays the episodes.
        user_files: A digest of the code and the files that the environment depends on.
        shared: The contents of such files by name, which the runs of a sweep or a search share.
            What one of them has played, the others copy.
    """

    def __init__(
        self,
        config: Config,
        storage: Storage,
        scorer: Scorer,
        user_files: str,
        shared: dict[str, bytes] | None = None,
    ) -> None:
        self._settings = config.evaluation
        self._storage = storage
        self._scorer = scorer
        self._shared = shared
        # The problems count by their digest, and not by where they lie.
        env = config.env.model_dump(mode="json", exclude={"problems"})
        self._conditions = fingerprint(
            comparable({"env": env}),
            config.seed,
            config.rollout.envs,
            agent_for(config).checks.playing_settings(),
            user_files,
        )

    def verdict(
        self,
        plan: Plan,
        evaluation: Evaluation,
        references: dict[str, Reference],
        *,
        needs_baseline: bool = True,
    ) -> Verdict:
        """Compare `evaluation`, which played `plan`, with each of the `references`.

        A reference that cannot play is left out with a warning. With `needs_baseline`, a baseline
        that cannot play is an error instead.
        """
        if plan.opponents:
            return self._verdict_of_games(evaluation, references)
        metric = self._metric_of(evaluation)
        compared_with = {}
        results = {}
        for name, reference in references.items():
            try:
                results[name] = self.results_of(name, reference, plan)
            except (EnvError, InputError) as error:
                if name == "baseline" and needs_baseline:
                    raise type(error)(
                        f"{error}\nThe training is done. Correct evaluation.baseline or leave it "
                        "out, and the same command finishes the run"
                    ) from None
                # The environment need not bear actions that no trained policy takes.
                _log.warning("There is no comparison with `%s`: %s", name, in_brief(error))
                continue
            compared_with[name] = self.compare(evaluation, results[name])
        return Verdict(figure=metric, compared_with=compared_with, results=results)

    def _verdict_of_games(self, evaluation: Evaluation, opponents: Iterable[str]) -> Verdict:
        """Compare our return with that of each of the `opponents`, in the games against it."""
        results = self._storage.fetch(evaluation.results)
        compared_with = {}
        for name in opponents:
            games = head_to_head(results, name)
            assert games is not None
            compared_with[name] = compare_scores(games.our_returns, games.their_returns)
        return Verdict(compared_with=compared_with)

    def _metric_of(self, evaluation: Evaluation) -> str:
        """The metric to compare by: `evaluation.best_by`, or the return if no episode has that."""
        return "return" if why_unscored(evaluation, self._settings) else self._settings.best_by

    def compare(self, evaluation: Evaluation, reference_results: File) -> Compared:
        """Compare `evaluation` with a reference's results on the same episodes."""
        metric = self._metric_of(evaluation)
        lower_is_better = self._settings.lower_is_better and metric == self._settings.best_by
        policy_scores = self.scores(evaluation.results, metric)
        reference_scores = self.scores(reference_results, metric)
        return compare_scores(policy_scores, reference_scores, metric, lower_is_better)

    def scores(self, results: File, metric: str) -> np.ndarray:
        """Read each episode's value of `metric` from a file of `results`."""
        return read_scores(self._storage.fetch(results), metric)

    def results_of(self, name: str, reference: Reference, policy_plan: Plan) -> File:
        """Return the results of the reference called `name` on the episodes of `policy_plan`.

        They are played only if no stored ones still hold.
        """
        plan = dataclasses.replace(
            policy_plan,
            weights=reference.weights or policy_plan.weights,
            stand_in=reference.stand_in,
            own_weights=policy_plan.weights,
            results=self._results_name(name, reference, policy_plan),
        )
        stored = self._copy_of_shared(plan.results) or self._stored(plan.results)
        if stored and self._still_holds(name, reference, plan, stored):
            return stored
        try:
            results = self._scorer.score(plan).results
        except EnvError:  # It may be transient. A second try plays only what is left.
            results = self._scorer.score(plan).results
        if self._shared is not None:
            self._shared[plan.results] = self._storage.read(results)
        return results

    def keep(self, name: str, reference: Reference, plan: Plan, results: File) -> None:
        """Store `results`, which playing `plan` gave, as those of the reference called `name`."""
        self._storage.write(self._results_name(name, reference, plan), self._storage.read(results))

    def _still_holds(self, name: str, reference: Reference, plan: Plan, stored: File) -> bool:
        """Whether the `stored` results are what the reference would score now.

        A rule may read files that we know nothing of, so it plays a few episodes again.
        """
        if not isinstance(reference.stand_in, Rule):
            return True
        if len(plan.numbers) <= _EPISODES_CHECKED:
            return False
        short_plan = dataclasses.replace(plan, numbers=plan.numbers[:_EPISODES_CHECKED])
        short_plan = dataclasses.replace(
            short_plan, results=self._results_name(name, reference, short_plan)
        )
        replayed_returns = self.scores(self._scorer.score(short_plan).results, "return")
        return np.array_equal(replayed_returns, self.scores(stored, "return")[:_EPISODES_CHECKED])

    def _results_name(self, name: str, reference: Reference, plan: Plan) -> str:
        problems = self._scorer.problems
        key = fingerprint(
            self._conditions,
            self._scorer.rules,
            reference.digest,
            problems.file.digest if problems else None,
            len(plan.numbers),
            *plan.opponent_digests,
        )
        return reference_name(name, key)

    def _copy_of_shared(self, name: str) -> File | None:
        """Write the results called `name` into this run, if another run has shared them."""
        if not self._shared or name not in self._shared:
            return None
        return self._storage.write(name, self._shared[name])

    def _stored(self, name: str) -> File | None:
        """The file of results called `name`, if it can be read."""
        if not (self._storage.root / name).is_file():
            return None
        file = file_in(self._storage, name)
        try:
            self.scores(file, "return")
        except (pa.ArrowException, OSError):
            return None
        return file
