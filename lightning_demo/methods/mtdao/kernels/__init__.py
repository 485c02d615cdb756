"""The local step, and the hiding of the agreed weights before it, in Triton."""
