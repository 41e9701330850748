"""Triton kernels. Importing any of them needs Triton, so only the GPU path does."""

OPTIONS = {"enable_fp_fusion": True}
"""For every launch. Left unsaid, Triton 3.9 warns that its default for fused multiply-adds is changing."""
