"""Makes the model, the task and the data from the settings."""
