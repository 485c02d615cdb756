"""Under ``min_workers``: collectives that outlive a worker, and a world that it can join again.

docs/contributing.md describes the protocol.
"""
