"""Supervised Python actors, each in its own OS process."""
