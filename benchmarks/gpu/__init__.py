"""The GPU path beside its alternatives, on random weights: `python -m benchmarks.gpu`."""
