"""Shows and records what a run does: on the terminal, in the run folder and in trackers.

The training loop calls a `RunLogger` (`run_logger`), which passes things on to the other modules.
`run_folder` lists the files of a run folder.
"""
