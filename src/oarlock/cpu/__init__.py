"""What makes a CPU faster, and would do nothing for a GPU. Each has a switch in `runtime.cpu`."""
