"""The native decoder, the models of `transformers`, and the files that describe either."""
