"""A modern decoder that predicts the next token."""
