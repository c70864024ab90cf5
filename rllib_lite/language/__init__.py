"""Agents that are a language model. All but `agent.py` needs the extra `llm`."""
