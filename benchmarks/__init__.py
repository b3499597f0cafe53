"""Speed and memory, as ratios between interleaved runs. Run each with `python -m`."""
