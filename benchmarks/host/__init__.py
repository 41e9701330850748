"""The engine's own time for each row, beside another commit's: `python -m benchmarks.host`."""
