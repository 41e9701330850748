"""Getting a step through a model on a device: eagerly or as a CUDA graph, and choosing how at start-up."""
