"""What a step does to `state`, as edits that a later attempt can make again.

`recorder.py` finds them by comparing the state with a shallow copy, and `replay.py` makes them in place.
"""
