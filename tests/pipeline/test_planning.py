import cloudpickle
import pytest
from below_flow import train_to
from runs import small

from rllib_lite.pipeline.evaluation import Scorer
from rllib_lite.storage.records import File, ProblemSet


def test_a_part_of_the_problems_is_spread_over_all_of_them():
    file = File(path="", digest="", size=0)
    scorer = Scorer(None, None, ProblemSet(file=file, count=7, integer_ids=True), small())
    assert scorer.plan(1, file, 4).numbers == [0, 1, 3, 5]
    assert scorer.plan(1, file, 99).numbers == list(range(7))


class LostWorkers:
    """Takes the first call of an evaluation as it would be sent, and then fails."""

    def as_free(self, calls):
        self.sent = cloudpickle.dumps(next(calls))
        raise ConnectionError


def test_what_a_worker_is_sent_for_a_chunk_does_not_grow_with_the_data_set():
    def bytes_sent(count):
        file = File(path="", digest="", size=0)
        workers = LostWorkers()
        problems = ProblemSet(file=file, count=count, integer_ids=True)
        scorer = Scorer(workers, None, problems, small())
        with pytest.raises(ConnectionError):
            scorer.score(scorer.plan(1, file, count))
        return len(workers.sent)

    assert bytes_sent(100_000) < 1.1 * bytes_sent(100)


def test_a_run_killed_before_its_first_batch_remembers_where_it_started_from(tmp_path):
    def first_weights(name, *overrides, origin=None):
        return train_to(0, small(*overrides), tmp_path / name, origin)["weights_digest"]

    digest = first_weights("a", "seed=1")
    assert first_weights("b", origin=tmp_path / "a") == first_weights("b") == digest
