"""`oarlock check`: a few steps on a layout, against the same in one process."""
