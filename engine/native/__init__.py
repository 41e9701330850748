"""Kernels for the CPU, in C, compiled for the machine at first use."""
