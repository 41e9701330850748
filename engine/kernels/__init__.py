"""Triton kernels. Importing any of them needs Triton, so only the GPU path does."""
