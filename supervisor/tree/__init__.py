"""The supervision tree, as a state machine: events and the time in, commands out."""

from .commands import (
    Changed,
    Command,
    Done,
    Ended,
    Exit,
    Happened,
    Listed,
    Standing,
    Start,
    State,
    Stop,
    Unlisted,
    Up,
    View,
)
from .tree import Tree

__all__ = [
    "Changed",
    "Command",
    "Done",
    "Ended",
    "Exit",
    "Happened",
    "Listed",
    "Standing",
    "Start",
    "State",
    "Stop",
    "Tree",
    "Unlisted",
    "Up",
    "View",
]
