"""A byte-level tokenizer for any chat template, and dialogues that need no weights."""

import re

import tokenizers
import transformers

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.conversation.dialogue import Dialogue
from rllib_lite.language.conversation.setup import ChatSetup
from rllib_lite.language.engines.drafts import Draft
from rllib_lite.language.engines.rounds import converse
from rllib_lite.language.examples import example_in

BAR = "\uff5c"
MARKUP = re.compile(
    rf"<[|{BAR}][^<>\s'\"{{}}+~]+[|{BAR}]?>|<\w+\|>|<(?:start|end)_of_\w+>|</?think>|</?assistant>"
)


def weather(city: str, days: int = 1, units: list[str] | None = None) -> str:
    """The forecast for a city."""
    return f"sunny in {city} for {days} days in {units}"


def tokenizer_with(template, markup_as_tokens=True):
    """With `markup_as_tokens`, it has a token for each control word, as a real model's does."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<BOS>", eos_token="<EOS>", chat_template=template
    )
    tokenizer.name_or_path = "the-model"
    if markup_as_tokens:
        tokenizer.add_tokens(sorted(set(MARKUP.findall(template))))
    return tokenizer


def chat_setup_with(tokenizer, **settings):
    config = LanguageConfig(model="any", **settings)
    return ChatSetup(config, Chat(tokenizer, None, config.chat_template_kwargs), 10**6)


def replayed(chat_setup, messages):
    dialogue = Dialogue(chat_setup)
    dialogue.replay(*example_in({"messages": messages}))
    return dialogue


def learned(chat_setup, dialogue):
    """Each run of tokens that carry loss, as text."""
    runs = []
    for sequence in dialogue.sequences:
        was_sampled = False
        for token, is_sampled in zip(sequence.tokens, sequence.sampled, strict=True):
            if is_sampled and not was_sampled:
                runs.append([])
            if is_sampled:
                runs[-1].append(token)
            was_sampled = is_sampled
    return [chat_setup.chat.decode(run) for run in runs]


class Says:
    """An engine that samples `texts` in turn, and the first choice where it is restricted."""

    def __init__(self, chat, texts):
        self.chat = chat
        self.texts = iter(texts)

    def generate(self, requests):
        (request,) = requests
        draft = Draft(request, self.chat)
        if request.choices:
            while not draft.done:
                draft.take(draft.allowed[0], -1.0, 0.0)
        else:
            for token in self.chat.encode(next(self.texts)):
                assert not draft.done
                draft.take(token, -1.0, 0.0)
        return [draft.answer]


def sampled(chat_setup, texts, questions=("QUESTION",), legal=()):
    """The dialogue in which the model says `texts`, and its actions for each question."""
    dialogue = Dialogue(chat_setup)
    actions = []

    def turns():
        for question in questions:
            actions.append((yield from dialogue.turn(question, legal)))

    converse([turns()], Says(chat_setup.chat, texts))
    return dialogue, actions
