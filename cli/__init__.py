"""The `bulkheads` command."""
