"""What stops a benchmark."""


class BenchmarkError(Exception):
    """A workload cannot be made, or a contender cannot finish it. No figure is given for half the work."""
