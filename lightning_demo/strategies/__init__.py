"""The Lightning front end: thin classes that connect the hooks of Trainer and Fabric to a ``Job``."""
