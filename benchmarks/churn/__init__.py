"""Jobs whose nodes leave and join, for min_workers.py."""
