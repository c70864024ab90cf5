"""What the flows do, without Prefect: the same stages, called directly and never retried."""

from rllib_lite.config.schedules import promotion
from rllib_lite.jobs.champions import Job
from rllib_lite.jobs.evaluation import open_evaluation
from rllib_lite.jobs.retraining import run_tick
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
