"""Making an iteration's updates one after another, which on a GPU is a CUDA graph replayed."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.replay import Transitions
from rllib_lite.fast_paths import Method

Step = Callable[[Transitions], Mapping[str, Tensor]]
_EAGER_STEPS = 2
"""Libraries make their buffers in these, which they cannot do during a recording."""


def repeat(
    step: Step,
    minibatches: Iterable[Transitions],
    learner: Learner,
    after: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Call `step` and `after` for each minibatch. Returns the means of `step`'s terms.

    On a GPU, the `step` of a built-in algorithm is replayed as a CUDA graph. So it must do the same
    each time, on tensors alone. `after`, and the `step` of a user's algorithm, may do anything.
    """
    is_recorded = learner.method == Method.CUDA_GRAPH
    history: dict[str, list[Tensor]] = {}
    updates = 0
    with torch.random.fork_rng([learner.device] * (learner.device.type == "cuda")):
        if learner.device.type == "cuda":
            torch.cuda.manual_seed(int(torch.randint(2**62, ())))
        for terms in _replayed(step, minibatches) if is_recorded else map(step, minibatches):
            for name, term in terms.items():
                history.setdefault(name, []).append(term.detach())
            updates += 1
            after()
    means = {name: float(torch.stack(terms).mean()) for name, terms in history.items()}
    return means | {"updates": updates}


def _replayed(step: Step, minibatches: Iterable[Transitions]) -> Iterator[Mapping[str, Tensor]]:
    """Recorded anew in each iteration, so that no number in it can go stale."""
    graph, stream, read = torch.cuda.CUDAGraph(), torch.cuda.Stream(), None
    for number, minibatch in enumerate(minibatches):
        if number < _EAGER_STEPS:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                terms = {name: term.detach() for name, term in step(minibatch).items()}
            torch.cuda.current_stream().wait_stream(stream)
            yield terms
            continue
        if read is None:
            read = minibatch.each(torch.clone)
            with torch.cuda.graph(graph, stream=stream):
                written = step(read)
        torch._foreach_copy_(read.tensors, minibatch.tensors)
        graph.replay()
        yield {name: term.detach().clone() for name, term in written.items()}
