"""What runs in the user's process: `start`, `connect`, `Node`, and the supervisor process's parent."""
