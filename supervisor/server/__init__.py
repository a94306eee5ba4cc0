"""The supervisor process's I/O: its loop, its socket and its child processes. `core` makes the decisions."""
