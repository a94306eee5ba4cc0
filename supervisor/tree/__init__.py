"""The supervision tree, as a state machine: events and the time in, commands out."""

from .commands import (
    Booted,
    Changed,
    Command,
    Done,
    Ended,
    Exit,
    Listed,
    SaveStanding,
    StartProcess,
    State,
    StopProcess,
    TreeEvent,
    Unlisted,
    View,
)
from .tree import Tree

__all__ = [
    "Booted",
    "Changed",
    "Command",
    "Done",
    "Ended",
    "Exit",
    "Listed",
    "SaveStanding",
    "StartProcess",
    "State",
    "StopProcess",
    "Tree",
    "TreeEvent",
    "Unlisted",
    "View",
]
