"""Messages, from their acceptance to their outcome."""
