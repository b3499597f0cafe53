"""Models, data and harnesses that the tests share."""
