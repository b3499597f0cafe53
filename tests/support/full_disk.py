"""A disk that is full, for this process alone."""

import contextlib
import resource
import sys


@contextlib.contextmanager
def room_for(size):
    """No file grows past that many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    skips_bytecode = sys.dont_write_bytecode
    # An import would leave its bytecode cut short, and break that module for every later process.
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        sys.dont_write_bytecode = skips_bytecode
