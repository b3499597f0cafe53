"""Datasets that turn users' files into batches of tokens.

`corpus.Corpus` reads documents and token files, and `chat.dataset.Chat` reads conversations. Both
find their files with `sources`, tokenise them once into the cache with `preparation`, and inherit
mixing and batching from `base`.
"""
