"""The journal: one SQLite file that the supervisor process writes and anyone may read."""
