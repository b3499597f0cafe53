"""What Oarlock needs of the operating system and of launchers."""
