"""Actors' output and log records: collected by the fork server, written to files, and read."""
