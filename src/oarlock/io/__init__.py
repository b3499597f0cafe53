"""Reads and writes files for the rest of Oarlock. Importing it loads no PyTorch.

`atomic` has the writes that survive a crash, and `files` turns the file system's errors into
messages for users. `cache` and `download` keep prepared data for all runs to share. `decoding` and
`records` read users' text and data files.
"""
