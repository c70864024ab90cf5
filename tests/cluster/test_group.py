"""Resource pools and worker groups on a real Ray."""

import os
import signal

import numpy as np
import psutil
import pytest
import ray
import torch
from builders import assert_same_batch, batch_of, grouped_proto
from runs import eventually
from toy_workers import Decorated, Plain

from rllib_lite.cluster import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from rllib_lite.cluster.group import SYSTEM_VARIABLES
from rllib_lite.errors import CapacityError, ClusterError

pytestmark = pytest.mark.usefixtures("ray_cluster")
PLAIN = RayClassWithInitArgs(cls=Plain)


def free(resource="CPU"):
    return ray.available_resources().get(resource, 0)


class TestFourWorkers:
    @pytest.fixture(scope="class")
    @classmethod
    def group(cls, ray_cluster):
        with RayWorkerGroup(
            resource_pool=RayResourcePool([4], use_gpu=False),
            ray_cls_with_init=RayClassWithInitArgs(cls=Plain, base=100),
            name_prefix="four",
            worker_env={"COLOUR": "blue"},
        ) as group:
            yield group

    def test_each_worker_knows_its_place(self, group):
        def values(key):
            return group.execute_all_sync("getenv", key=key)

        assert values("RANK") == values("LOCAL_RANK") == ["0", "1", "2", "3"]
        for key in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RAY_LOCAL_WORLD_SIZE"):
            assert values(key) == ["4"] * 4
        assert values("MASTER_ADDR") == ["127.0.0.1"] * 4
        assert len({int(port) for port in values("MASTER_PORT")}) == 1
        assert values("COLOUR") == ["blue"] * 4
        assert values("HOME") == [os.environ["HOME"]] * 4

    def test_async_and_rank_zero_forms(self, group):
        assert ray.get(group.execute_all_async("nap", 0)) == [0, 1, 2, 3]
        assert ray.get(group.execute_rank_zero_async("nap", seconds=0)) == 0
        assert group.execute_rank_zero_sync("getenv", "RANK") == "0"
        assert group.first() == ("0", 4)

    def test_a_list_as_long_as_the_group_is_still_broadcast(self, group):
        expected = [[100 + rank] * 4 for rank in range(4)]
        assert group.add([0] * 4) == group.execute_all_sync("add", values=[0] * 4) == expected

    @pytest.mark.parametrize("size", [0, 2, 4, 7])
    def test_scattered_rows_come_back_once_each_in_order(self, group, size):
        rows = list(range(size))
        assert group.echo(rows) == rows
        assert group.echo(rows=np.array(rows)).tolist() == rows
        assert group.echo(torch.tensor(rows)).tolist() == rows

    @pytest.mark.parametrize("size", [2, 7])
    def test_batches_and_protos_scatter(self, group, size):
        batch = batch_of([[row] * (row + 1) for row in range(size)])
        assert_same_batch(group.echo(batch), batch)
        proto = group.echo(grouped_proto([[row] for row in range(size)]))
        assert proto.non_tensor_batch["group_ids"].tolist() == list(range(size))
        assert proto.batch["original_rm_scores"].sum(1).tolist() == list(range(size))

    def test_only_the_named_arguments_are_split(self, group):
        pairs = group.pair([0] * 5, list("abcde"), right=list(range(5)))
        assert pairs == [
            (0, 5, "a", 0),
            (0, 5, "b", 1),
            (1, 5, "c", 2),
            (2, 5, "d", 3),
            (3, 5, "e", 4),
        ]
        with pytest.raises(ValueError, match="equally long"):
            group.pair([], [1], [1, 2])

    def test_work_goes_to_whichever_worker_is_free(self, group):
        ranks = dict(group.execute_as_free("nap", [(2,)] + [(0,)] * 9))
        assert sorted(ranks) == list(range(10))
        assert list(ranks.values()).count(ranks[0]) == 1

    def test_errors_keep_their_type_and_name_the_rank(self, group):
        with pytest.raises(KeyError, match="Raised in four rank 1"):
            group.execute_all_sync("fail")
        with pytest.raises(AttributeError, match=r"Did you mean getenv\?"):
            group.execute_all_sync("get_env")


def test_groups_share_an_uneven_pool_and_its_gpus_until_the_last_closes():
    pool = RayResourcePool([1, 1], use_gpu=True)
    first = RayWorkerGroup(pool, PLAIN)
    second = RayWorkerGroup(pool, RayClassWithInitArgs(Decorated, "hello"))
    assert second.say() == ["hello 0", "hello 1"]
    assert sorted(first.execute_all_sync("getenv", "CUDA_VISIBLE_DEVICES")) == ["0", "1"]
    pids = first.execute_all_sync("pid")
    first.close()
    eventually(lambda: not any(map(psutil.pid_exists, pids)))
    assert second.say() == ["hello 0", "hello 1"]
    assert free("GPU") == 0
    second.close()
    eventually(lambda: (free(), free("GPU")) == (8, 2))
    with pytest.raises(RuntimeError, match="is closed"):
        second.say()


@pytest.mark.parametrize("name", SYSTEM_VARIABLES)
def test_a_system_variable_cannot_be_overridden(name):
    before = len(ray.util.placement_group_table())
    with pytest.raises(ValueError, match=f"override {name},"):
        RayWorkerGroup(RayResourcePool([1]), PLAIN, worker_env={name: "9"})
    assert len(ray.util.placement_group_table()) == before


def test_a_request_that_cannot_fit_says_what_was_asked_and_what_there_is():
    with pytest.raises(CapacityError, match=r"asked for 9 CPUs, as \[9\].* have 8 CPUs"):
        RayWorkerGroup(RayResourcePool([9]), PLAIN)
    with pytest.raises(CapacityError, match=r"3 CPUs and 3 GPUs.* have 8 CPUs and 2 GPUs"):
        RayWorkerGroup(RayResourcePool([2, 1], use_gpu=True), PLAIN)
    with (
        RayWorkerGroup(RayResourcePool([1], cpus_per_process=7), PLAIN),
        pytest.raises(CapacityError, match=r"asked for 2 CPUs.* no room in 1 s"),
    ):
        RayWorkerGroup(RayResourcePool([2], timeout=1), PLAIN)
    eventually(lambda: free() == 8)


def test_a_failed_constructor_frees_the_pool():
    with pytest.raises(TypeError, match="colour"):
        RayWorkerGroup(RayResourcePool([1]), RayClassWithInitArgs(Plain, colour="red"))
    eventually(lambda: free() == 8)


def test_a_frozen_worker_misses_its_deadline_and_a_dead_one_is_named():
    with RayWorkerGroup(RayResourcePool([2, 1]), PLAIN, "crew") as group:
        assert group.execute_all_sync("getenv", "LOCAL_WORLD_SIZE") == ["3"] * 3
        pids = group.execute_all_sync("pid")
        os.kill(pids[2], signal.SIGSTOP)
        group.timeout = 1
        with pytest.raises(TimeoutError, match=r"^crew rank 2 gave no answer"):
            group.execute_all_sync("pid")
        os.kill(pids[1], signal.SIGKILL)
        group.timeout = 60
        with pytest.raises(ClusterError, match="crew rank 1 was lost"):
            group.execute_all_sync("pid")
    eventually(lambda: not any(map(psutil.pid_exists, pids)))
