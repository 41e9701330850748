"""How a figure is written for a reader."""


def share(value: float) -> str:
    """A percentage that is never rounded up to all."""
    return f"{min(value, 0.999) if value < 1 else value:.1%}"
