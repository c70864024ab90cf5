"""The problems and the reward for `plain_command.py`: sums of two digits."""

import re


def problems():
    for first in range(10):
        for second in range(10):
            yield {"question": f"What is {first} + {second}?", "sum": first + second}


def reward(answer, problem):
    """1 for the right number alone, and a half if the answer only ends with it."""
    numbers = re.findall(r"\d+", answer)
    is_right = numbers[-1:] == [str(problem["sum"])]
    is_alone = answer.strip(" .").isdigit()
    return {"score": is_right * (1.0 if is_alone else 0.5), "success": is_right and is_alone}
