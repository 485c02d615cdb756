"""Saving and resuming: one protocol for every front end, and the files of ranks and of shards."""
