"""The OpenAI-compatible endpoint on loopback. It knows nothing of tokens or models."""
