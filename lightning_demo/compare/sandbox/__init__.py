"""Having the operating system keep a command, and whatever it starts, from changing the user's files."""
