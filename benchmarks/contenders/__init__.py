"""The programs that are timed, each behind the same call."""
