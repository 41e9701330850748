"""Replies to a batch file, each in its line's dialect."""
