"""``lightning-demo compare``: running a script in a sandbox, and what goes on inside its processes meanwhile."""
