"""The engines that generate a language model's answers: transformers in process, or vLLM."""
