"""Tools: how they are declared, described to a model, and run."""
