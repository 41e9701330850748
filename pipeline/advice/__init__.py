"""Finds what keeps prompts from sharing, by trying a fix on a sample and counting what it saves."""
