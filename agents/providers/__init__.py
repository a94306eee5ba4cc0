"""Sending one request to a model. Only Anthropic's API is supported."""
