"""The checks of a program's run that come before any worker starts. They load no model.

The last of them runs the program up to its first call, to see that it calls our endpoint at all.
"""

import contextlib
import logging
import time

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.programs import Program
from rllib_lite.errors import InputError
from rllib_lite.language.programs.api.endpoint import Endpoint
from rllib_lite.language.programs.api.inbox import Inbox
from rllib_lite.language.programs.processes.launcher import Launcher
from rllib_lite.language.programs.processes.process import Ending, ProgramProcess
from rllib_lite.problems.table import ProblemTable

_log = logging.getLogger(__name__)
NEEDS_PROBLEMS = "Program needs a data set; set env.problems"
_MOST_PROBLEMS_TRIED = 5
"""A program may answer some problems without the model."""
_POLL_SECONDS = 0.02
_SLOW_SECONDS = 15
_THE_PROGRAMS_OWN = (
    "tools",
    "max_tool_rounds",
    "max_result_chars",
    "think",
    "actions_per_turn",
    "legal_only",
    "unreadable_penalty",
    "max_turns",
    "history",
)
"""The settings under `language` for a conversation that the run itself conducts."""


def program_of(factory: EnvFactory) -> Program:
    """The `Program` that `factory` makes. It may have neither wrappers nor a limit on steps."""
    if factory.wrappers or factory.config.max_episode_steps:
        raise InputError(
            "a program takes no steps, so leave env.wrappers and env.max_episode_steps out. Its "
            "limits are under language.program"
        )
    program = factory.make()
    assert isinstance(program, Program)
    return program


def check_settings(language: LanguageConfig) -> None:
    """Refuse settings that would have no effect, since the program conducts the conversation."""
    for name in _THE_PROGRAMS_OWN:
        if getattr(language, name) != LanguageConfig.model_fields[name].default:
            raise InputError(
                f"language.{name} has no effect on a program, which has its own prompts, tools and "
                "turns; leave it out. A program's limits are under language.program"
            )


def try_program(program: Program, language: LanguageConfig, problems: ProblemTable | None) -> None:
    """Refuse a program that makes no call which the endpoint can answer, and say why."""
    if not problems:
        raise InputError(NEEDS_PROBLEMS)
    for function in program.rewards.functions:
        function.check_columns(problem.row for problem in problems)
    seconds = language.program.timeout_seconds
    tries = min(_MOST_PROBLEMS_TRIED, len(problems))
    with contextlib.ExitStack() as stack:
        endpoint = stack.enter_context(contextlib.closing(Endpoint(language.model)))
        launcher = Launcher(program, endpoint.base_url, endpoint.model, seconds)
        stack.callback(launcher.close)
        for number in range(tries):
            problem = problems[number * len(problems) // tries]
            inbox = endpoint.open_inbox()
            process = launcher.launch(problem.row, inbox.key, seed=0)
            try:
                has_hung = not _wait_for_a_call(program, process, inbox, seconds)
            finally:
                process.kill()
                process.wait()
            if inbox.waiting_count:
                return
            if has_hung:
                break
    ending = process.ending()
    cause = _likely_cause(program, ending, inbox, bool(endpoint.wrong_keys), has_hung)
    raise InputError(
        f"the program {program.name} got no answer from the model, as on problem {problem.id}: "
        f"{cause}{ending.log_excerpt}"
    )


def _wait_for_a_call(
    program: Program, process: ProgramProcess, inbox: Inbox, seconds: float
) -> bool:
    """Wait until the program has called or ended. False if that takes over `seconds`."""
    started = time.monotonic()
    has_warned = False
    while not (inbox.waiting_count or process.has_ended):
        waited = time.monotonic() - started
        if waited > seconds:
            return False
        if waited > _SLOW_SECONDS and not has_warned:
            has_warned = True
            _log.warning(
                "The program %s has not called the model in %d s. Check that %s. It has %g s.",
                program.name,
                _SLOW_SECONDS,
                _how_to_call(program),
                seconds,
            )
        process.wait(_POLL_SECONDS)
    return True


def _likely_cause(
    program: Program, ending: Ending, inbox: Inbox, has_wrong_key: bool, has_hung: bool
) -> str:
    if inbox.refusals:
        return f"its call was refused. {inbox.refusals[0].removesuffix('.')}"
    if has_wrong_key and program.function:
        return (
            "it called the endpoint with another key than its episode's. Make the client inside "
            "the function, with llm.api_key, and not when the module is imported"
        )
    if has_wrong_key:
        return "it called the endpoint with another key than its episode's. Use OPENAI_API_KEY"
    if has_hung:
        what = "passed language.program.timeout_seconds"
    else:
        what = ending.failure or "gave its answer"
    return f"it {what}, and never called the endpoint. Check that {_how_to_call(program)}"


def _how_to_call(program: Program) -> str:
    if program.function:
        return "its client takes llm.base_url and llm.api_key, and no address of its own"
    return "it takes the address from OPENAI_BASE_URL, and the key from OPENAI_API_KEY"
