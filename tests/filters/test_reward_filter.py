"""The rollout filter's scores and strategies, on a `Batch` and on a `DataProto`."""

import numpy as np
import pytest
import torch
from builders import batch_of, grouped_batch, grouped_proto
from hypothesis import given
from hypothesis import strategies as st

from rllib_lite.data import Batch
from rllib_lite.filters import RewardRolloutFilter, RolloutFilterConfig
from rllib_lite.filters.reward_filter import judge_groups

FORMS = [grouped_batch, grouped_proto, lambda returns: grouped_proto(returns, trailing_axis=True)]
TOTALS = [[1], [4], [2], [3], [0]]


def run(batch, **settings):
    return RewardRolloutFilter(RolloutFilterConfig(**settings)).filter(batch)


def kept(batch, **settings):
    result, _ = run(batch, **settings)
    assert type(result) is type(batch)
    if isinstance(result, Batch):
        ids = result.rows["group_id"]
    else:
        ids = result.non_tensor_batch["group_ids"]
    return list(dict.fromkeys(ids.tolist()))


def scores(batch, metric):
    return judge_groups(batch, RolloutFilterConfig(metric=metric)).scores.tolist()


@pytest.mark.parametrize("form", FORMS)
def test_ragens_cases(form):
    sized = {"num_groups": 4, "group_size": 2}
    low = form([[1, 1.1], [5, 5], [10, 20], [0, 0]])
    assert kept(low, lower_ratio=0.5, ratio=1, filter_type="largest", **sized) == [0]
    high = form([[1, 2], [5, 5], [10, 20], [0, 0]])
    assert kept(high, ratio=0.5, include_zero=False, **sized) == [2]
    assert len(high) == 8


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"ratio": 0.5}, [1, 3]),
        ({"ratio": 0.0}, [1]),
        ({"ratio": 0.5, "filter_type": "smallest"}, [0, 4]),
        ({"ratio": 0.5, "filter_type": "smallest", "include_zero": False}, [0, 2]),
        ({"strategy": "top_k", "k": 3}, [1, 2, 3]),
        ({"strategy": "top_k", "k": 9}, [0, 1, 2, 3, 4]),
        ({"strategy": "top_p", "ratio": 0.7}, [1, 3]),  # 4 + 3 is exactly 70% of 10.
        ({"strategy": "top_p", "ratio": 0.71}, [1, 2, 3]),
        ({"strategy": "top_p", "ratio": 1.0}, [0, 1, 2, 3]),
        ({"strategy": "top_p_softmax", "ratio": 0.63}, [1]),  # The softmax: .636, .234, .086...
        ({"strategy": "top_p_softmax", "ratio": 0.9}, [1, 2, 3]),
        ({"strategy": "top_p_softmax", "ratio": 0.8, "filter_type": "smallest"}, [0, 4]),
        ({"strategy": "min_p", "ratio": 0.5}, [1, 2, 3]),
        (
            {"strategy": "min_p", "ratio": 0.5, "filter_type": "smallest", "include_zero": False},
            [0, 2],
        ),
    ],
)
def test_strategies(settings, expected):
    assert kept(grouped_batch(TOTALS), metric="reward", **settings) == expected


@pytest.mark.parametrize("to_form", [lambda batch: batch, Batch.to_proto])
def test_metrics_by_hand(to_form):
    entropy = [1.0, 3.0, 4.0, 9.0, 5.0]
    mask = [True, True, True, False, True]
    batch = to_form(batch_of([[1, 1], [6, 0], [3]], [0, 0, 1], entropy=entropy, loss_mask=mask))
    assert scores(batch, "reward_variance") == pytest.approx([8**0.5, 0])
    assert scores(batch, "reward") == [4, 3]
    assert scores(batch, "reward_sum") == [8, 3]
    assert scores(batch, "entropy") == [3, 5]
    assert scores(batch, "entropy_variance") == pytest.approx([2**0.5, 0])
    assert scores(batch, "length") == [1.5, 1]
    assert scores(batch, "toy_envs:widest_return") == [4, 0]
    assert scores(batch, lambda group: len(group.rows) + group.id) == [2, 2]


def test_groups_go_by_id_rows_keep_their_order_and_ties_go_to_the_lower_id():
    batch = batch_of([[0], [0], [7], [1], [1], [7], [7]], groups=[9, 4, 2, 4, 9, 2, 2])
    result, metrics = run(batch, strategy="top_k", k=1)
    assert result.rows["episode_id"].tolist() == [1, 3]
    assert (metrics["groups"], metrics["groups_kept"]) == (3, 1)
    assert run(batch, include_zero=False)[0].rows["episode_id"].tolist() == [0, 1, 3, 4]


def test_rows_of_one_episode_add_up():
    batch = batch_of([[1], [2], [3]], episodes=[5, 5, 6])
    assert scores(batch, "reward_variance") == [0]


def test_rounding_is_no_variance_but_a_small_difference_is():
    batch = batch_of(
        [[0.1], [0.1], [0.1], [0.1, 0.2], [0.3], [0.1, 0.2, -0.3], [0], [1e-9], [2e-9]],
        groups=[0, 0, 0, 1, 1, 2, 2, 3, 3],
    )
    assert kept(batch, include_zero=False) == [3]


def test_a_share_is_not_lost_to_rounding():
    assert len(kept(grouped_batch([[n] for n in range(100)]), metric="reward", ratio=0.29)) == 29


@pytest.mark.parametrize("form", FORMS)
def test_an_empty_selection_is_an_empty_batch(form):
    result, metrics = run(form([[1, 1], [2]]), include_zero=False)
    assert len(result) == 0
    assert (metrics["groups_zero"], metrics["kept_score_mean"]) == (2, 0)
    assert len(run(result)[0]) == 0


def test_text_ids_other_arrays_and_meta_info_come_along():
    proto = grouped_proto([[1, 1], [1, 5]])
    proto.non_tensor_batch |= {"group_ids": np.array(list("bbaa")), "uid": np.array(list("wxyz"))}
    proto.meta_info["step"] = 3
    result, _ = run(proto, ratio=0.5)
    assert (result.non_tensor_batch["uid"].tolist(), result.meta_info) == (["y", "z"], {"step": 3})


@pytest.mark.parametrize(
    ("returns", "settings", "message"),
    [
        ([[1, 2]], {"num_groups": 2}, "num_groups is 2 but the batch holds 1"),
        ([[1, 2], [3]], {"group_size": 2}, "group 1 holds 1 episodes"),
        ([[1], [-1]], {"metric": "reward", "strategy": "top_p"}, "use top_p_softmax"),
        ([[1], [torch.nan]], {"metric": "reward"}, "group 1 scores nan"),
        ([[1]], {"metric": "entropy"}, "needs entropy or entropys"),
        ([[1]], {"metric": lambda group: None}, "return one number"),
    ],
)
def test_what_cannot_be_filtered_is_explained(returns, settings, message):
    with pytest.raises(ValueError, match=message):
        run(grouped_proto(returns), **settings)


@given(st.lists(st.lists(st.integers(-3, 3), min_size=1, max_size=4), min_size=1), st.floats(0, 1))
def test_both_forms_keep_the_same_groups_and_none_dropped_beats_one_kept(returns, ratio):
    chosen = kept(grouped_batch(returns), ratio=ratio)
    assert chosen == kept(grouped_proto(returns), ratio=ratio)
    stds = np.array([np.std(group, ddof=1) if len(group) > 1 else 0 for group in returns])
    assert stds[chosen].min() >= np.delete(stds, chosen).max(initial=0) - 1e-9
