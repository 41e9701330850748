"""How often the slow tests repeat with another seed or another kill."""

import os


def trials(usual: int, thorough: int) -> int:
    return thorough if os.environ.get("THOROUGH") else usual
