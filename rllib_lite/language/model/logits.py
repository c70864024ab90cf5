"""From the model's last hidden states to log-probabilities and entropies, a chunk at a time.

Logits have the size of the vocabulary: several copies of them take 2 MiB and more for each token.
So only one chunk's exist at a time, and the backward pass computes them again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rllib_lite.language.chat.template import Tokens

CHUNK_ROWS = {"cpu": 128, "cuda": 1024}
"""The most rows of logits at a time. Each chunk costs a pass over the output layer's gradient."""


class SampledTokens(NamedTuple):
    """Tokens that were sampled from some distributions. Several may come from the same one."""

    allowed: Sequence[Tokens | None]
    """For each distribution, the tokens that it is restricted to, or None."""
    distributions: Tensor
    """For each token, the index of its distribution."""
    tokens: Tensor


def score_in_chunks(
    logits_of: Callable[[Tensor], Tensor],
    inputs: Tensor,
    sampled: SampledTokens,
    entropy_gradient: bool,
) -> tuple[Tensor, Tensor]:
    """The log-probability of each `sampled` token, and the entropy of its distribution.

    Args:
        logits_of: Gives the logits of some rows of `inputs`.
        inputs: A row for each distribution, such as the hidden state that it is predicted from.
        sampled: What is to be scored.
        entropy_gradient: Whether the entropy is to have a gradient.
    """

    def score(chunk: Tensor, start: int, in_chunk: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = restricted(logits_of(chunk), sampled.allowed[start : start + len(chunk)])
        entropy = _entropy_of(log_probs if entropy_gradient else log_probs.detach())
        rows = sampled.distributions[in_chunk] - start
        cells = rows * log_probs.shape[1] + sampled.tokens[in_chunk]
        # Unlike `index_select`, indexing adds up repeated entries' gradients in a varying order.
        return log_probs.flatten().index_select(0, cells), entropy.index_select(0, rows)

    chunk_rows = CHUNK_ROWS[inputs.device.type]
    chunks = inputs.split(chunk_rows)
    chunk_of_token = sampled.distributions // chunk_rows
    scores = []
    for number, chunk in enumerate(chunks):
        arguments = (chunk, number * chunk_rows, (chunk_of_token == number).nonzero()[:, 0])
        # The backward pass begins with the last chunk, so keeping its logits costs nothing.
        if torch.is_grad_enabled() and number < len(chunks) - 1:
            scores.append(checkpoint(score, *arguments, use_reentrant=False))
        else:
            scores.append(score(*arguments))

    place_of_token = chunk_of_token.argsort(stable=True).argsort()
    log_probs, entropies = zip(*scores, strict=True)
    return (
        torch.cat(log_probs).index_select(0, place_of_token),
        torch.cat(entropies).index_select(0, place_of_token),
    )


def finished_logits(logits: Tensor, text_config: Any) -> Tensor:
    """Do to the output layer's `logits` what the common families of models do after that layer."""
    for key in ("logit_scale", "lm_head_multiplier"):
        factor = getattr(text_config, key, None)
        if factor:
            logits = logits * factor
    divisor = getattr(text_config, "logits_scaling", None)
    if divisor:
        logits = logits / divisor
    cap = getattr(text_config, "final_logit_softcapping", None)
    if cap:
        logits = torch.tanh(logits / cap) * cap
    return logits


def restricted(logits: Tensor, allowed: Sequence[Tokens | None]) -> Tensor:
    """Log-probabilities, [n, vocabulary], with each row's mass on its allowed tokens."""
    if any(allowed):
        barred = torch.zeros_like(logits, dtype=torch.bool)
        for row, tokens in enumerate(allowed):
            if tokens:
                barred[row] = True
                barred[row, list(tokens)] = False
        logits = logits.masked_fill(barred, -1e30)  # Finite, so that the entropy is too.
    return logits.log_softmax(1)


def _entropy_of(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(1)
