"""Importing the user's classes and reading their annotations, for callers, workers and the host alike."""
