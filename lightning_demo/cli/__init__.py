"""The ``lightning-demo`` command. It imports torch only when a command needs it, and never Lightning."""
