"""Model weights by name, from and to files that other programs read: safetensors and the hub."""
