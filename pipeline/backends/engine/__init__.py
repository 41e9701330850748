"""Engines at work: in this process or as Ray actors, and which of them gets which shard."""
