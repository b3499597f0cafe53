"""Finds candidates and similar entities in a trained run, for `oarlock neighbours`.

It works from a checkpoint, and needs neither the model nor, unless asked, the edges:

    retriever.py      `Retriever` and `neighbours`, which put the other modules together.
    saved_table.py    Reads the vectors and the ids of one type of entity from a checkpoint.
    exact_search.py   Scores every candidate, with a block of the table in memory at a time.
    faiss_search.py   Searches a FAISS index, which may be approximate and quantised.
    links.py          Numbers the edges of a dataset as the run numbers its entities.
    mixture.py        Describes an entity by the clusters of the entities that it links to.
"""
