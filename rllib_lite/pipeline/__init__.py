"""Everything that a training run does, apart from Prefect.

opening.py opens a `Run`, and loop.py advances it by calling the functions in stages.py. sources/
makes each iteration's data, checks/ refuses bad requests early, and verdict/ judges the result.
"""
