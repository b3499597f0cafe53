"""Pipeline parallel: the chain, its stages, their schedules, and the links between them."""
