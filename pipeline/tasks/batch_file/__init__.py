"""Batch files: each provider's lines as requests. `results/batch_replies` answers them."""
