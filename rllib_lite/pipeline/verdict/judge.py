"""Playing the references on the episodes that a policy was evaluated on, and comparing."""

import dataclasses
import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rllib_lite.agents.stand_ins import RandomActions, Rule, StandIn
from rllib_lite.arguments.placeholders import comparable
from rllib_lite.config import Config
from rllib_lite.errors import EnvError, InputError, in_brief
from rllib_lite.pipeline.evaluation import Plan, Scorer
from rllib_lite.pipeline.identity import fingerprint
from rllib_lite.pipeline.stopping import why_unscored
from rllib_lite.pipeline.verdict.pairing import compare_scores, read_scores
from rllib_lite.storage import Storage, file_in
from rllib_lite.storage.layout import reference_name
from rllib_lite.storage.records import Baseline, Compared, Evaluation, File, Verdict
from rllib_lite.workers.agents import agent_for

_log = logging.getLogger(__name__)
_EPISODES_CHECKED = 5


@dataclass(frozen=True)
class Reference:
    """Something that plays the evaluation's episodes beside our policy."""

    digest: str
    """Stands for how it acts."""
    weights: File | None = None
    stand_in: StandIn | None = None


def references_for(
    config: Config, first_weights: File | None, baseline: Baseline | None
) -> dict[str, Reference]:
    """Those that apply to a run, by their names in `compared_with`."""
    references = {}
    if first_weights:
        references["start"] = Reference(first_weights.digest, first_weights)
    if agent_for(config).checks.has_stand_ins:
        references["random"] = Reference("random", stand_in=RandomActions())
    if baseline and baseline.weights:
        references["baseline"] = Reference(baseline.digest, baseline.weights)
    elif baseline:
        references["baseline"] = Reference(baseline.digest, stand_in=Rule.named(baseline.name))
    return references


class Judge:
    """A reference's results are a file that is named after all that decides them.

    So they are played once, for the run's end, any later end and `evaluate` alike.
    """

    def __init__(self, config: Config, storage: Storage, scorer: Scorer, user_files: str) -> None:
        """`user_files` is a digest of the code and the files that the environment depends on."""
        self._settings = config.evaluation
        self._storage = storage
        self._scorer = scorer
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
        ours: Evaluation,
        references: dict[str, Reference],
        *,
        needs_baseline: bool = True,
    ) -> Verdict:
        """How `ours`, the evaluation that played `plan`, compares with each reference.

        One that cannot play is left out with a warning, unless it is a baseline that is needed.
        """
        figure = self.figure_of(ours)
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
            compared_with[name] = self.compare(ours, results[name])
        return Verdict(figure=figure, compared_with=compared_with, results=results)

    def figure_of(self, ours: Evaluation) -> str:
        """`evaluation.best_by`, or the return if no episode of `ours` has that."""
        return "return" if why_unscored(ours, self._settings) else self._settings.best_by

    def compare(self, ours: Evaluation, theirs: File) -> Compared:
        figure = self.figure_of(ours)
        lower_is_better = self._settings.lower_is_better and figure == self._settings.best_by
        our_scores = self.scores(ours.results, figure)
        return compare_scores(our_scores, self.scores(theirs, figure), figure, lower_is_better)

    def scores(self, results: File, figure: str) -> np.ndarray:
        return read_scores(self._storage.fetch(results), figure)

    def results_of(self, name: str, reference: Reference, like: Plan) -> File:
        """The results of `reference` on the episodes of `like`."""
        plan = dataclasses.replace(
            like,
            weights=reference.weights or like.weights,
            stand_in=reference.stand_in,
            results=self._results_name(name, reference, like),
        )
        stored = self._stored(plan.results)
        if stored and self._still_holds(name, reference, plan, stored):
            return stored
        try:
            return self._scorer.score(plan).results
        except EnvError:  # It may be passing. A second try plays only what is left.
            return self._scorer.score(plan).results

    def keep(self, name: str, reference: Reference, plan: Plan, results: File) -> None:
        """Take `results`, which `plan` gave, as those of `reference`."""
        self._storage.write(self._results_name(name, reference, plan), self._storage.read(results))

    def _still_holds(self, name: str, reference: Reference, plan: Plan, stored: File) -> bool:
        """A rule may read files that we know nothing of, so it plays a few episodes again."""
        if not isinstance(reference.stand_in, Rule):
            return True
        if len(plan.numbers) <= _EPISODES_CHECKED:
            return False
        few = dataclasses.replace(plan, numbers=plan.numbers[:_EPISODES_CHECKED])
        few = dataclasses.replace(few, results=self._results_name(name, reference, few))
        again = self.scores(self._scorer.score(few).results, "return")
        return np.array_equal(again, self.scores(stored, "return")[:_EPISODES_CHECKED])

    def _results_name(self, name: str, reference: Reference, like: Plan) -> str:
        problems = self._scorer.problems
        key = fingerprint(
            self._conditions,
            self._scorer.rules,
            reference.digest,
            problems.file.digest if problems else None,
            len(like.numbers),
        )
        return reference_name(name, key)

    def _stored(self, name: str) -> File | None:
        if not (self._storage.root / name).is_file():
            return None
        file = file_in(self._storage, name)
        try:
            self.scores(file, "return")
        except (pa.ArrowException, OSError):
            return None
        return file
