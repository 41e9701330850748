"""How a figure is written for a reader."""


def share(value: float) -> str:
    """A percentage that is never rounded up to all."""
    return f"{min(value, 0.999) if value < 1 else value:.1%}"


def duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
