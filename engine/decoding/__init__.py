"""Decoders, which decide what a request feeds the model next, and the reading of logits for them."""
