"""Documents and token files, packed into windows."""
