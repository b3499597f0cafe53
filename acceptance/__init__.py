"""Long runs that check the figures in the docs. Each has a make target."""
