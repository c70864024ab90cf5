"""Reward functions in each convention, and some that fail. `SEEN` has what they were given."""

import time

from tiny_models import Doors

SEEN = []


def ours_with_messages(response, row, messages):
    SEEN.append(messages)
    return 1


def ours_in_another_order(problem, answer):
    SEEN.append((answer, problem))
    return 1


def trl(**kwargs):
    SEEN.append(kwargs)
    return [1] * len(kwargs["completions"])


def any_trl(completions, **kwargs):
    return trl(completions=completions, **kwargs)


def verl(data_source, solution_str, ground_truth, extra_info=None):
    SEEN.append((data_source, solution_str, ground_truth, extra_info))
    return 1


def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    SEEN.append((data_sources, solution_strs, ground_truths, extra_infos))
    return [{"score": 1, "acc": 0.5}] * len(solution_strs)


def verifiers(prompt, completion, answer, info, state):
    SEEN.append((prompt, completion, answer, info, state["answer"]))
    return 1


def verifiers_group(completions, answers, states):
    SEEN.append((completions, answers, [state["info"] for state in states]))
    return [1] * len(completions)


def equals_gold(completion, answer, **kwargs):
    return float(completion == answer)


def shortest_in_group(completions, **columns):
    lengths = [len(completion) for completion in completions]
    return [float(length == min(lengths)) for length in lengths]


def fewer_tokens(completions, completion_ids, log_metric, **columns):
    log_metric("group size", len(completions))
    return [-len(ids) for ids in completion_ids]


def needs_a_column(completions, solution):
    return [float(one is not None) for one in solution]


def only_one(completions):
    return [1]


def slowly_and_not_for_x(completions):
    time.sleep(0.2 * len(completions))
    return [None if completion == "x" else 1 for completion in completions]


def sum_of_characters(answer, problem):
    return sum(map(ord, answer))


def always_one(answer, problem):
    return 1.0


def pays_unless_x(answer, problem):
    if answer == "x":
        raise ValueError("cannot grade x")
    return float(answer)


def group_pays_unless_x(completions, **columns):
    values = [pays_unless_x(completion, None) for completion in completions]
    return [value + len(values) for value in values]


def pays_unless_bad(answer, problem):
    if problem.get("bad"):
        raise KeyError("a bad problem")
    return problem["pays"]


class Brittle(Doors):
    """Raises at "x". Its first instance also raises once at "y"."""

    has_failed = False

    def step(self, action):
        if action == "x" or (action == "y" and not Brittle.has_failed):
            Brittle.has_failed = True
            raise RuntimeError("the door broke")
        return super().step(action)
