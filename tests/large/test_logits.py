"""Logits in chunks, and long rows without a dense mask."""

import pytest
import torch
import transformers
from tiny_models import LLAMA
from torch.utils._python_dispatch import TorchDispatchMode

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.model import logits, packing
from rllib_lite.language.model.network import Decisions, LanguageNetwork

VOCABULARY = 1009
SIZES = LLAMA | {"vocab_size": VOCABULARY, "max_position_embeddings": 2048}
KINDS = {
    "plain": transformers.LlamaConfig(**SIZES),
    "capped": transformers.Gemma2Config(**SIZES, head_dim=8, final_logit_softcapping=0.5),
    "multiplied": transformers.CohereConfig(**SIZES, logit_scale=0.3, pad_token_id=0),
    "divided": transformers.GraniteConfig(**SIZES, logits_scaling=4.0),
}


class Squaring(transformers.LlamaForCausalLM):
    """Does something to its logits that no setting tells of."""

    def forward(self, **inputs):
        outputs = super().forward(**inputs)
        outputs.logits = outputs.logits.square()
        return outputs


def network_of(kind):
    torch.manual_seed(0)
    if kind == "unknown":
        model = Squaring(KINDS["plain"])
    else:
        model = transformers.AutoModelForCausalLM.from_config(KINDS[kind])
    return LanguageNetwork(model.eval(), LanguageConfig(model="tiny", temperature=0.7))


def sampled(tokens, prompt=2, allowed=None):
    answer = tokens[prompt:]
    positions = range(prompt, len(tokens))
    return Decisions(tuple(tokens[:-1]), positions, answer, [allowed] * len(answer))


@pytest.mark.parametrize("kind", [*KINDS, "unknown"])
def test_chunks_give_the_models_own_numbers_and_gradients(monkeypatch, kind):
    monkeypatch.setitem(logits.CHUNK_ROWS, "cpu", 3)
    network = network_of(kind)
    assert network.has_known_logits == (kind != "unknown")
    sequences = [[1, 2, 9, 4, 9, 4, 4], [1, 2, 5, 6, 7], [1, 2, 5, 8], [3, 2, 9, 4]]
    restrictions = [None, None, None, (4, 9)]
    rows = [sampled(row, allowed=among) for row, among in zip(sequences, restrictions, strict=True)]

    expected = []
    for tokens, allowed in zip(sequences, restrictions, strict=True):
        own_logits = network.model(input_ids=torch.tensor([tokens])).logits[0, 1:-1] / 0.7
        choices = list(allowed or range(VOCABULARY))
        distribution = torch.distributions.Categorical(logits=own_logits[:, choices])
        taken = torch.tensor([choices.index(token) for token in tokens[2:]])
        expected.append(torch.stack([distribution.log_prob(taken), distribution.entropy()]))
    expected = torch.cat(expected, dim=1)
    found = torch.stack(network.assess(rows, entropy_gradient=True)[:2])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)

    weights = torch.randn(expected.shape)
    parameters = list(network.model.parameters())
    gradients = [torch.autograd.grad((x * weights).sum(), parameters) for x in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


class Watch(TorchDispatchMode):
    """Finds the most bytes that tensors of some shape have taken at one time."""

    def __init__(self, is_watched):
        super().__init__()
        self.is_watched = is_watched
        self.alive = []
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and self.is_watched(result.shape):
            storage = result.untyped_storage()
            reference = torch.multiprocessing.reductions.StorageWeakRef(storage)
            self.alive = [entry for entry in self.alive if not entry[0].expired()]
            if all(reference != other for other, _ in self.alive):
                self.alive.append((reference, storage.nbytes()))
            self.peak = max(self.peak, sum(size for _, size in self.alive))
        return result


def peak_bytes(network, rows, is_watched):
    assert network.shares and network.has_known_logits
    with Watch(is_watched) as watch:
        assessed = network.assess(rows, entropy_gradient=True)
        (assessed.log_probs + assessed.entropy).sum().backward()
    return watch.peak


def test_the_memory_for_logits_does_not_grow_with_a_row():
    def is_logits(shape):
        return len(shape) > 1 and shape[-1] == VOCABULARY

    network = network_of("plain")
    short, long = (
        peak_bytes(network, [sampled(list(range(length)))], is_logits) for length in (258, 898)
    )
    assert short == long < 10 * 128 * VOCABULARY * 4


def test_long_rows_get_no_dense_mask(monkeypatch):
    def is_square(shape):
        return len(shape) > 1 and min(shape[-2:]) >= 200

    network = network_of("plain")
    rows = [sampled([*range(1, length), 0], prompt=length - 3) for length in (300, 250)]
    with torch.no_grad():
        in_a_tree = network.assess(rows).log_probs
    assert peak_bytes(network, rows, is_square) > 300 * 300
    monkeypatch.setattr(packing, "LARGEST_TREE", 200)
    assert peak_bytes(network, rows, is_square) == 0
    torch.testing.assert_close(network.assess(rows).log_probs, in_a_tree, rtol=0, atol=1e-4)


def test_long_rows_are_packed_apart_from_trees(monkeypatch):
    monkeypatch.setattr(packing, "LARGEST_TREE", 4)
    rows = [(1, 2, 3), (9,) * 6, (1, 2, 4), (9,) * 5, (1, 5)]
    assert list(packing.packs(rows, 100, shared=True)) == [[0, 2], [4], [3, 1]]
