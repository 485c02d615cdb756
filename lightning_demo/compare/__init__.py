"""What runs inside the script's own processes during ``lightning-demo compare``."""
