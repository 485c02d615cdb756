"""Triton kernels for the operations beside this package. Importing any of them needs Triton."""
