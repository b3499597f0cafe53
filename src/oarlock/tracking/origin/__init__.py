"""Where each start of a run came from: its command, code and packages."""
