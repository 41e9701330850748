"""A run: from a checked job, round by round, to a finished folder."""
