"""Tools that a language model calls.

`box.py` runs the user's functions. `template_form.py` and `plain_form.py` are the two ways in which
calls are written in the model's text.
"""
