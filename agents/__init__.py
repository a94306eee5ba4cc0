"""LLM agents as supervised actors."""
