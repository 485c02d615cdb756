"""Under ``min_workers``: how a job regroups after a loss, and hands its state to a worker that joins."""
