"""Built-in recipes. Each is a settings file with its model, data and task, on the public API."""
