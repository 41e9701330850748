"""What `doctor` and the benchmarks measure with: a device's limits, the arithmetic of a job, random models."""
