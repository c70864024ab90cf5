"""Training a user's agent program, which calls the model through an OpenAI-compatible endpoint.

`processes/` runs the program once for each episode, and `api/` serves its calls. `rounds.py`
gathers the calls of all episodes into batches, and `call_tree.py` keeps the sampled tokens.
"""
