"""Which samples a rank needs at each step, and fetching them."""
