"""Builds the datasets, the task, the model and its companions from the settings.

These modules run once, before the first step. `settings_checks` comes first. `Trainer` then calls
`datasets` and `task`, and last `model`, which constructs the user's module and lays it out on the
mesh.
"""
