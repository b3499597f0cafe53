"""Applies the tensor and context axes to an unedited model, by means of `oarlock.split`.

- `feature_trace` follows the features of each matrix through `forward`, and `weight_plan` chooses
  from that, or from the user's plan, which weights to split and how.
- `weights` stores those weights split, as DTensors.
- `tokens` splits the tokens where they enter the blocks.
- `calls` makes the axes active while the model runs, and shows it its weights as split tensors.
- `trial` makes these choices before the run, and `axes` applies them and describes them.
"""
