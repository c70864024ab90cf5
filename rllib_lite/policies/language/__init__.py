"""Language models as policies. Needs the extra `llm`."""
