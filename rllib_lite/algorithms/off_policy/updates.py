"""`repeat`: the loop over an iteration's minibatches, for an off-policy algorithm.

On a GPU, one update of a built-in algorithm is recorded as a CUDA graph and then replayed, since
launching a small network's kernels costs far more than running them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.replay import Transitions
from rllib_lite.fast_paths import Method

Step = Callable[[Transitions], Mapping[str, Tensor]]
_EAGER_STEPS = 2
"""The updates before the recording. Libraries make buffers in them, which a recording forbids."""


def repeat(
    step: Step,
    minibatches: Iterable[Transitions],
    learner: Learner,
    after: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Call `step` and then `after` for each minibatch.

    On a GPU, the `step` of a built-in algorithm is replayed as a CUDA graph. So it must do the same
    each time, on tensors alone. `after`, and the `step` of a user's algorithm, may do anything.

    Args:
        step: Makes one update from a minibatch, and returns tensors to report.
        minibatches: Usually `experience.minibatches(...)`.
        learner: The learner that the algorithm was built with.
        after: Work between updates, such as copying a target network when that is due.

    Returns:
        The mean of each tensor that `step` reports, and the number of `updates`.
    """
    if learner.method == Method.CUDA_GRAPH:
        terms_of_updates = _replayed(step, minibatches)
    else:
        terms_of_updates = (step(minibatch) for minibatch in minibatches)

    is_on_gpu = learner.device.type == "cuda"
    history: dict[str, list[Tensor]] = {}
    updates = 0
    with torch.random.fork_rng(devices=[learner.device] if is_on_gpu else []):
        if is_on_gpu:  # The trainer has seeded the CPU's generator, and the GPU's follows from it.
            torch.cuda.manual_seed(int(torch.randint(2**62, ())))
        for terms in terms_of_updates:  # Each turn makes one update.
            for name, term in terms.items():
                history.setdefault(name, []).append(term.detach())
            updates += 1
            after()
    means = {name: float(torch.stack(values).mean()) for name, values in history.items()}
    return means | {"updates": updates}


def _replayed(step: Step, minibatches: Iterable[Transitions]) -> Iterator[Mapping[str, Tensor]]:
    """Make the updates by replaying a CUDA graph of `step`, and yield the terms of each.

    The graph is recorded anew in each iteration, so that no Python number in it can go stale.
    """
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    graph_inputs = None
    for number, minibatch in enumerate(minibatches):
        if number < _EAGER_STEPS:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                terms = {name: term.detach() for name, term in step(minibatch).items()}
            torch.cuda.current_stream().wait_stream(stream)
            yield terms
            continue
        if graph_inputs is None:
            graph_inputs = minibatch.each(torch.clone)
            with torch.cuda.graph(graph, stream=stream):
                graph_outputs = step(graph_inputs)
        torch._foreach_copy_(graph_inputs.tensors, minibatch.tensors)
        graph.replay()
        yield {name: term.detach().clone() for name, term in graph_outputs.items()}
