"""Collectives of CPU ranks on one host, through shared memory in place of gloo."""
