"""The Lightning front end: thin classes that connect Trainer and Fabric hooks to ``optim``."""
