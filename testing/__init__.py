"""Test actors in milliseconds."""
