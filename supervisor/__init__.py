"""The supervisor process, and the host that starts it."""
