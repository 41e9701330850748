"""Finds words, numbers, dates and an answer's values in a text, however it spells them."""
