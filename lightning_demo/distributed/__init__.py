"""The only code that calls collectives, and the count of what they cost."""
