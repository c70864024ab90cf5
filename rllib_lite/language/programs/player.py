"""The `Player` of an agent program, which runs it for many episodes side by side.

Training and evaluation both use it. It owns an endpoint and a launcher, from the first episode
until `close`.
"""

import contextlib
from collections.abc import Callable
from functools import cached_property

import torch

from rllib_lite.agents.base import NextEpisode
from rllib_lite.agents.episodes import Episode
from rllib_lite.base.seeds import derive_seed
from rllib_lite.data.batch import Batch
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.grading import Grading
from rllib_lite.envs.text.response import TrainerState
from rllib_lite.errors import InputError
from rllib_lite.language.batches import as_batch
from rllib_lite.language.player import score_failures
from rllib_lite.language.policy import TextGenerator
from rllib_lite.language.programs.answering import CallAnswerer
from rllib_lite.language.programs.api.endpoint import Endpoint
from rllib_lite.language.programs.checks import NEEDS_PROBLEMS, program_of
from rllib_lite.language.programs.processes.launcher import Launcher
from rllib_lite.language.programs.rounds import Rounds
from rllib_lite.language.programs.running import RunningProgram
from rllib_lite.language.programs.scoring import EndedProgram

_KILL_SECONDS = 5


class ProgramPlayer:
    """Runs a process for each environment slot. It takes the arguments of `TextPlayer`."""

    def __init__(
        self,
        policy: TextGenerator,
        factory: EnvFactory,
        count: int,
        *,
        bf16: bool,
        trainer_state: Callable[[int], TrainerState],
        keeps_rendered: bool = False,
    ) -> None:
        self.policy = policy
        self.episodes: list[Episode | None] = [None] * count
        self._program = program_of(factory)
        self._success_return = factory.success_return
        self._bf16 = bf16
        self._trainer_state = trainer_state
        self._keeps_rendered = keeps_rendered
        self._running: set[RunningProgram] = set()
        self._to_close = contextlib.ExitStack()

    def start(self, slot: int, episode: Episode | None) -> None:
        """Give `slot` its next episode, or none. Its program is started only in `play`."""
        self.episodes[slot] = episode

    def play(
        self,
        next_episode: NextEpisode,
        noise_key: int | None,
        steps: int | None = None,
        policy_version: int = 0,
    ) -> Batch:
        """Play until no slot has an episode, whatever `steps` says.

        `next_episode` refills a slot whose episode has ended. Without `noise_key`, answers are
        greedy.
        """
        chat_setup = self.policy.chat_setup
        grading = Grading(self._program.rewards, chat_setup.calls)
        trainer_state = self._trainer_state(policy_version)
        ended: list[EndedProgram] = []

        def finish(running: RunningProgram) -> RunningProgram | None:
            ended.append(self._ended(running))
            ended[-1].submit(grading, trainer_state)
            episode = running.episode
            successor = next_episode(episode)
            self.episodes[self.episodes.index(episode)] = successor
            # Episodes start in the order of their groups, so a group that no slot has is over.
            if all(other.group != episode.group for other in self.episodes if other):
                grading.close_group(episode.group)
            return self._launch(successor, noise_key) if successor else None

        try:
            programs = [self._launch(episode, noise_key) for episode in self.episodes if episode]
            with torch.autocast(self.policy.device.type, torch.bfloat16, self._bf16):
                Rounds(programs, self.policy.engine, chat_setup.config.program, finish).run()
            grading.finish()
        finally:
            self._kill_programs()
            chat_setup.calls.cancel()
            self.policy.engine.forget()
        ended.sort(key=lambda program: program.episode.id)
        played = [program.outcome(self._success_return) for program in ended]
        score_failures(played, chat_setup.config.failed_reward)
        return as_batch(played, policy_version, self._keeps_rendered)

    def close(self) -> None:
        """End the launcher and the endpoint."""
        self._to_close.close()

    @cached_property
    def _endpoint(self) -> Endpoint:
        endpoint = Endpoint(self.policy.chat_setup.config.model)
        self._to_close.callback(endpoint.close)
        return endpoint

    @cached_property
    def _launcher(self) -> Launcher:
        seconds = self.policy.chat_setup.config.program.timeout_seconds
        launcher = Launcher(self._program, self._endpoint.base_url, self._endpoint.model, seconds)
        self._to_close.callback(launcher.close)
        return launcher

    def _launch(self, episode: Episode, noise_key: int | None) -> RunningProgram:
        if episode.problem is None:
            raise InputError(NEEDS_PROBLEMS)
        chat_setup = self.policy.chat_setup
        inbox = self._endpoint.open_inbox()
        # A group's episodes draw the same random numbers, so that luck is not taken for skill.
        seed = derive_seed(episode.seed, "program")
        process = self._launcher.launch(episode.problem.row, inbox.key, seed)
        answerer = CallAnswerer(chat_setup, episode.id, noise_key)
        running = RunningProgram(episode, process, inbox, answerer, chat_setup.config.program)
        self._running.add(running)
        return running

    def _ended(self, running: RunningProgram) -> EndedProgram:
        self._running.remove(running)
        self._endpoint.close_inbox(running.inbox)
        ending = running.process.ending()
        self._launcher.preload(ending.libraries)
        return EndedProgram(self._program, running, ending, self.policy.chat_setup)

    def _kill_programs(self) -> None:
        """End the programs that an error or a stop has left running."""
        for running in self._running:
            running.process.kill()
            self._endpoint.close_inbox(running.inbox)
        while self._running:
            self._running.pop().process.wait(_KILL_SECONDS)
