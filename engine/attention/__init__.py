"""Attention over the prefix tree. Every back end computes what `reference` spells out."""
