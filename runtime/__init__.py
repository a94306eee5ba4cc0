"""What runs in an actor's or a caller's process, and the fork server that makes actors."""
