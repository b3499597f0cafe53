"""Everything that has to be tried on a GPU, in one command."""
