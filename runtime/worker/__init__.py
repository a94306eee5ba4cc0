"""What runs in an actor's process: its loop, its handlers, `ctx`, steps and state."""
