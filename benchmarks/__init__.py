"""Times the engine beside its peers. The command is `python -m benchmarks.throughput`."""
