"""Turns the user's files of edges into datasets of numbered edges.

The files are read once, into the cache, and every run then maps the result into memory:

    edges.py         The datasets `Edges` and `HeldOut`, which read the cache.
    questions.py     Groups the training edges into questions, for K-vs-all training.
    ranges.py        Reads many ranges of an array at once.
    preparation.py   Finds the files of each split, and writes the cache.
    remote.py        Copies the files at a URL into the cache.
    formats.py       Tells the format of a file, also if its name has no suffix.
    numbering.py     Gives each entity a row of its embedding table, and each relation an index.
    named_edges.py   Reads a file of any format as edges of text ids.
    edge_lists.py    Works out the delimiter, the header and the comments of a text file.
    columns.py       Decides which columns are the source, the relation and the target.
    planted.py       Generates a graph, for a run that is given no files.
"""
