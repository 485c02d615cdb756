"""The ``lightning-demo`` command. It starts on the standard library alone, and never imports Lightning itself."""
