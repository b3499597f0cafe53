"""Starts a job's ranks, restarts them after a failure, and reports how the job has ended.

`job` has the entry points. On each host, an `Agent` (`agent`) runs that host's rank processes
(`local`), finds the other hosts (`rendezvous`) and stays in touch with them (`peers`). `ssh` and
`slurm` start the agents of a cluster. Ranks that torchrun or srun has started are used as they are.

This is not PyTorch's elastic agent, although it uses that agent's rendezvous. The elastic agent
restarts its workers after any failure, and so retries bad input, such as a mistake in the settings,
until its restarts are used up. Here each rank says what kind of failure it had (`failures`). A
failure that a restart would only repeat ends the job at once, with one message and the right exit
status.
"""
