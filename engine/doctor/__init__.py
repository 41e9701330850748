"""Checks this machine: `python -m prefixflow.engine.doctor`. Only the checks' own processes import torch."""
