"""Actors' output and log records: captured in the actor, collected by the fork server, written and read."""
