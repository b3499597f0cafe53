"""Saving, resuming and exporting runs.

Begin with `manager.CheckpointManager`, through which the training loop does all of its saving.

- What is saved: `run_state` collects a run's state into a `snapshot`, with the help of
  `model_state`, `optimizer_state` and `user_state`. `metadata` defines the JSON data that describes
  the run, such as its step and its settings.
- How it is saved: `writer` copies the snapshot to the host (`staging`), writes it in the background
  and commits it. `storage` manages the folder or the bucket, and `manifest` defines the file
  format.
- How it is read: `reader` reads any part of any tensor, on any layout. `resume` chooses the
  checkpoint to continue from, and `saved_run` opens one for evaluation or export.
- Weights alone: `warm_start` implements `init_from`, and `export` writes safetensors. Both rest on
  the formats in `weights`.

The format is Oarlock's own because PyTorch's distributed checkpoint unpickles what it reads.
"""
