"""What the flows do, without Prefect: the same stages, called directly and never retried."""

from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.config.schedules import promotion
from rllib_lite.jobs.champions import Job
from rllib_lite.jobs.evaluation import open_evaluation
from rllib_lite.jobs.retraining import run_tick
from rllib_lite.jobs.side_by_side import Room, side_by_side
from rllib_lite.jobs.tuning.folder import tune_folder, tune_storage
from rllib_lite.jobs.tuning.running import SearchRunner
from rllib_lite.jobs.tuning.search import Budget, Search
from rllib_lite.jobs.tuning.space import space_of
from rllib_lite.pipeline.loop import advance
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.stages import directly


def finish(run):
    if not run.is_over:
        with run.attempt(None):
            while not run.is_over:
                advance(run, directly)
    return run.summary()


def train(config, run_dir=None, from_run=None):
    with open_run(config, run_dir, from_run) as run:
        return finish(run)


def train_to(iteration, config, run_dir=None, from_run=None):
    """Leave the run unfinished after `iteration`, as if it had been killed there."""
    with open_run(config, run_dir, from_run) as run:
        while run.store.progress is None or run.iteration < iteration:
            advance(run, directly)
        return run.summary()


def evaluate(run_dir, *request, **options):
    with open_evaluation(run_dir, *request, **options) as job:
        return job.score()


class Host:
    flow_run_id = None

    def train(self, run, name, start):
        finish(run)

    def evaluate(self, job):
        return job.score()

    def announce(self, event, payload):
        pass

    def close_dead_flow_run(self, dead):
        pass


def retrain(config, job_dir, **rules):
    return (job := Job(job_dir)).describe(run_tick(config, job, promotion(**rules), Host()))


class SearchHost:
    def __init__(self, parallel, stop_flag):
        self.room = Room(parallel, parallel, 0)
        self.stop_flag = stop_flag

    def run_all(self, jobs):
        if self.room.runs == 1:
            return [job() for job, _ in jobs]
        return side_by_side([(job, Room(1, 1, 0)) for job, _ in jobs], self.room, self.stop_flag)

    def train_trial(self, trial, member, stopping):
        with open_run(member.config, member.run_dir) as run:
            run.early_stopping = stopping
            finish(run)

    def train_again(self, trial, member):
        train(member.config, member.run_dir)

    def check_machinery(self, error):
        pass

    def trial_ended(self, trial):
        pass

    def trials_ended(self):
        pass


def tune(config, space, tune_dir, trials=30, parallel=1, minutes=None, host=SearchHost):
    space = space_of(config, space)
    storage = tune_storage(tune_folder(config, space, tune_dir), config, space)
    stop_flag = StopFlag()
    with storage.hold():
        search = Search(config, space, Budget(trials, parallel, minutes), storage, stop_flag.check)
        return SearchRunner(search, host(parallel, stop_flag)).run()
