"""Children and their processes, from their start to their exit."""
