"""Scoring the responses of one round, side by side and while the model goes on sampling.

The player submits each response as its episode ends. After `Grading.finish`, `reward_of` gives each
submission's reward.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rllib_lite.envs.contract import ContractViolation
from rllib_lite.envs.text.calls import Calls, Failure
from rllib_lite.envs.text.response import Response
from rllib_lite.envs.text.rewards import RewardFunction, Rewards, Score

Outcome = Score | Failure | ContractViolation
"""What one function made of a response: a score, an error, or a value that is no score."""


@dataclass
class Submission:
    """One response, with what each function made of it once `Grading.finish` has returned."""

    response: Response
    outcomes: dict[str, Outcome] = field(default_factory=dict)


class _StartedCall:
    """A call of one reward function on one or more submissions, which starts when this is made."""

    def __init__(
        self, calls: Calls, function: RewardFunction, submissions: Sequence[Submission]
    ) -> None:
        self.function = function
        self.submissions = submissions
        self._notes: list[Score] = [{} for _ in submissions]
        responses = [submission.response for submission in submissions]
        self._pending = calls.start(function.call(responses, self._notes))

    def wait(self) -> bool:
        """Wait for the call, and give each submission its outcome. Returns False if it failed."""
        returned = self._pending()
        outcomes: Sequence[Outcome] = [returned] * len(self.submissions)
        if not isinstance(returned, Failure):
            try:
                outcomes = self.function.scores_in(returned, self._notes)
            except ContractViolation as breach:
                outcomes = [breach] * len(self.submissions)
        for submission, outcome in zip(self.submissions, outcomes, strict=True):
            submission.outcomes[self.function.name] = outcome
        return not isinstance(returned, Failure)


class Grading:
    """The reward functions' calls for one round of episodes.

    A function that scores one response starts as soon as that is submitted. A function that scores
    a group starts when the group is closed.
    """

    def __init__(self, rewards: Rewards, calls: Calls) -> None:
        self._rewards = rewards
        self._calls = calls
        self._open_groups: dict[int, dict[int, Submission]] = {}
        self._started: list[_StartedCall] = []

    def submit(self, response: Response, group: int = 0, episode: int = 0) -> Submission:
        """Begin to score `response`. The ids `episode` order the responses of a `group`."""
        submission = Submission(response)
        self._open_groups.setdefault(group, {})[episode] = submission
        for function in self._rewards.functions:
            if not function.scores_groups:
                self._started.append(_StartedCall(self._calls, function, [submission]))
        return submission

    def close_group(self, group: int) -> None:
        """Say that no more responses of `group` will come."""
        members = self._open_groups.pop(group, {})
        submissions = [members[episode] for episode in sorted(members)]
        for function in self._rewards.functions:
            if function.scores_groups and submissions:
                self._started.append(_StartedCall(self._calls, function, submissions))

    def finish(self) -> None:
        """Wait until every submission has its outcomes."""
        for group in list(self._open_groups):
            self.close_group(group)
        failed = [call for call in self._started if not call.wait()]
        searches = [self._isolate_failures(call) for call in failed if len(call.submissions) > 1]
        # The searches advance in turns, so that the calls of all groups are under way together.
        while searches:
            searches = [search for search in searches if next(search, False)]

    def _isolate_failures(self, failed: _StartedCall) -> Iterator[bool]:
        """Find the responses that a group's call failed on, and score the others without them.

        If all shared the failure they would tie, and a response that crashes the function would be
        no worse than any other. Yields True each time that it has started calls, before it waits
        for them.
        """
        function = failed.function
        alone = [
            _StartedCall(self._calls, function, [submission]) for submission in failed.submissions
        ]
        yield True
        harmless = [call.submissions[0] for call in alone if call.wait()]
        if len(harmless) > 1:
            together = _StartedCall(self._calls, function, harmless)
            yield True
            together.wait()


def reward_of(rewards: Rewards, submission: Submission) -> tuple[float, Score] | Failure:
    """A graded submission's reward and `info`, or the first failure of a function."""
    scores = []
    for function in rewards.functions:
        outcome = submission.outcomes[function.name]
        if isinstance(outcome, ContractViolation):
            raise outcome
        if isinstance(outcome, Failure):
            return outcome
        scores.append(outcome)
    return rewards.total(scores)
