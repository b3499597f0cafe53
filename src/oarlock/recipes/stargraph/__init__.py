"""Finding a path in a star graph, which next-token models fail to learn."""
