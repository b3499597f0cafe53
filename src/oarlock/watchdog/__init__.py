"""Notices when a job hangs, or a rank is slow or out of memory, and says which rank it is.

A hang is noticed in `hang_detector`. What leads up to it:

1. The training loop writes its step and phase into a `Heartbeat` (`heartbeat`).
2. On each rank, the threads of a `RankMonitor` (`monitor`) read that and the loop's stack
   (`stacks`), and publish a `RankStatus` (`status`) about once a second.
3. A `HangDetector` compares all ranks' statuses with the timeouts, and writes a report that names
   the rank that is behind. The monitor then ends the job with that report.

`stragglers` finds a slow rank from the same statuses, and `memory` explains a lack of memory. The
engine uses all of this through one `Watchdog` (`watchdog`). None of it adds a collective to a step.
"""
