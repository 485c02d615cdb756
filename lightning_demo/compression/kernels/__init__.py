"""The tile compressor in Triton.

One program handles one tile. A step takes a fixed number of launches for each shape of tile, and the host never waits.
"""
