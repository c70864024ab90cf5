"""Retraining judges a first candidate by the same bound as the candidate's own estimate."""

from types import SimpleNamespace

import numpy as np
import pytest

from rllib_lite.estimates.judging import Played, against_log
from rllib_lite.estimates.results import write_returns
from rllib_lite.jobs.estimated_comparison import EstimatedCandidate
from rllib_lite.storage import file_at
from rllib_lite.storage.records.estimates import Fitted


@pytest.mark.parametrize("starts", [5, 40])
def test_the_bound_over_the_log_is_that_of_the_runs_estimate(tmp_path, starts):
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 1, starts)
    logged = 100 + noise - noise.mean()
    behaviour = rng.normal(100, 0.1, (8, starts))
    policy = rng.normal(110, 0.1, (8, starts))
    estimate = against_log(Fitted(), Played(policy, 0, 0, 0), behaviour, logged)
    returns = {
        "estimated_return": policy,
        "behaviour_return": behaviour,
        "logged_return": np.broadcast_to(logged, behaviour.shape),
    }
    write_returns(returns, tmp_path / "returns.parquet")
    storage, results = file_at(tmp_path / "returns.parquet")
    run = SimpleNamespace(
        storage=storage, estimate=estimate.model_copy(update={"results": results})
    )

    comparison = EstimatedCandidate(run, confidence=0.95).against_log()

    assert comparison.lower_bound == pytest.approx(estimate.difference_interval[0])
