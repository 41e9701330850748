"""The most that a job may ask for. Each is far above real use, and is checked before the work that it bounds."""

from typing import Any

CELL_CHARACTERS = 100_000_000
ROW_CHARACTERS = 200_000_000
"""Of a row as a text file spells it, after unpacking."""
ROW_LINES = 5_000_000
DOCUMENT_PAGES = 5_000
DOCUMENT_BYTES = 500_000_000
"""Of its file, and of that unpacked."""
DOCUMENT_SECONDS, OCR_SECONDS = 120, 3_600
DOCUMENT_MEMORY = 4 << 30
MESSAGES = 10_000
LABELS = 10_000
ITEMS = 10_000
TASKS = 1_000
CHAIN = 50
"""Tasks of which each reads the one before. Each is a round, and a round replays all earlier ones."""
TEMPLATE_STEPS = 1_000_000
"""Turns of loops, and calls, in one rendering."""
TEMPLATE_DIGITS = 4_300
"""Python prints no longer number."""
TEMPLATE_OVERRUNS = 5
"""Renderings past a limit, with none within, after which the fault is the template's and not a row's."""
PATTERN_SECONDS = 1
"""For a `sensitive` pattern on one text, and as much again for each million characters."""
DEPTH = 100
"""Lists and objects inside one another: in a cell, a schema, or a YAML or JSON file."""
SCHEMA_DEPTH = 32
"""Schemas inside one another, with each `$ref` followed."""
SCHEMA_PARTS = 50_000
"""Schemas inside a schema, with each `$ref` followed."""
SCHEMA_PATTERN_PARTS = 100_000
"""Of one pattern, with the repeats that it demands written out."""
SCHEMA_PATTERN_SECONDS = 1
YAML_ALIAS_VALUES = 100_000
YAML_ALIAS_CHARACTERS = 10_000_000
"""What a file's aliases may add to it."""


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEPTH + 1):
        holders = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not holders:
            return False
        level = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
    return True
