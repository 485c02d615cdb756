"""Process groups and collectives, the count of what they cost, and the watchdog that turns hangs into errors."""
