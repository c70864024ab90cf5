"""Generating on vLLM servers, which the user starts.

`engine.py` samples through the HTTP client in `server.py`. The policy reaches the servers as an
adapter (`adapters.py`) or as all of the model's weights (`whole_weights.py`).
"""
