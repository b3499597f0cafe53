"""Readers: processes that load a job's data, and hand it to trainers over Arrow Flight."""
