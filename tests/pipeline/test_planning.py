from below_flow import train_to
from runs import small

from rllib_lite.pipeline.evaluation import Scorer
from rllib_lite.storage.records import File, ProblemSet


def test_a_part_of_the_problems_is_spread_over_all_of_them():
    file = File(path="", digest="", size=0)
    scorer = Scorer(None, None, ProblemSet(file=file, count=7, integer_ids=True), small())
    assert scorer.plan(1, file, 4).numbers == [0, 1, 3, 5]
    assert scorer.plan(1, file, 99).numbers == list(range(7))


def test_a_run_killed_before_its_first_batch_remembers_where_it_started_from(tmp_path):
    def first_weights(name, *overrides, origin=None):
        return train_to(0, small(*overrides), tmp_path / name, origin)["weights_digest"]

    digest = first_weights("a", "seed=1")
    assert first_weights("b", origin=tmp_path / "a") == first_weights("b") == digest
