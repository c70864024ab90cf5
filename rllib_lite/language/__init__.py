"""Agents that are a language model. Start reading at `agent.py`, which puts the parts together.

That module can be imported without the extra `llm`. Loading a model or a tokenizer needs it.
"""
