from runs import small

from rllib_lite.runtime import stages
from rllib_lite.runtime.evaluating import Plan
from rllib_lite.runtime.records import File, ProblemSet
from rllib_lite.runtime.run import open_run


def test_a_part_of_the_problems_is_spread_over_all_of_them():
    file = File(path="", digest="", size=0)
    problems = ProblemSet(file=file, count=7, integer_ids=True)
    assert Plan.of(1, file, 4, problems).numbers == [0, 1, 3, 5]
    assert Plan.of(1, file, 99, problems).numbers == list(range(7))


def test_a_run_killed_before_its_first_batch_remembers_where_it_started_from(tmp_path):
    def first_weights(name, *overrides, origin=None):
        with open_run(small(*overrides), tmp_path / name, origin) as run:
            run.begin(stages.initialize(run))
            return run.summary()["weights_digest"]

    digest = first_weights("a", "seed=1")
    assert first_weights("b", origin=tmp_path / "a") == first_weights("b") == digest
