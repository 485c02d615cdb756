"""The tile compressor and its parts: tiles, transforms, top-k and the wire format. Nothing here communicates."""
