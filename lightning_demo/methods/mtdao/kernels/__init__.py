"""The local step in Triton."""
