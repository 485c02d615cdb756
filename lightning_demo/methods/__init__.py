"""The methods. Each has its step near the top of its ``engine.py``."""
