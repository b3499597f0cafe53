"""What records say of speed and memory, and traces of steps."""
