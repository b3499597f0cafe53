"""Readers: processes, usually on other machines, that load a job's data for its trainers.

A reader opens the same datasets with the same settings as the trainers would, and serves collated
micro-batches by position over Arrow Flight (gRPC). It keeps no state, so any reader can answer any
request, and one that fails is simply skipped.

- In a trainer, `loader` requests batches ahead of time, `pool` chooses a reader and retries, and
  `client` is the connection to one reader.
- In a reader, `endpoint` checks where it listens, `server` receives the requests, and `workers`
  loads the samples. The `oarlock reader` command starts these.
- Both sides use `protocol` for the messages and their signatures, and `identity` to check that they
  would load the same samples.
"""
