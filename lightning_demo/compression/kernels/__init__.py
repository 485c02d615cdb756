"""The tile compressor in Triton."""
