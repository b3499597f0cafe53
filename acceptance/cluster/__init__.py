"""Real hosts in network namespaces, with sshd and SLURM. `make cluster` runs these, as root."""
