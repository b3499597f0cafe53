"""Built-in recipes: settings files, each beside any code that only it needs, on the public API."""
