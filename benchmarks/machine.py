"""The hardware and software that a figure was taken on."""

from prefixflow.engine.measure.machine import describe_hardware, library_versions

__all__ = ["describe_hardware", "library_versions"]
