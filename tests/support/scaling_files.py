"""Writes token files in the layout of Aleph Alpha's scaling."""

import json

import numpy as np

from support.texts import save


def save_scaling_tokens(prefix, documents, dtype="int32", index_dtype="int64"):
    lengths = np.array([len(document) for document in documents])
    pairs = np.stack([lengths.cumsum() - lengths, lengths], 1)
    meta = {"dtype": dtype, "index_dtype": index_dtype, "document_count": len(documents)}
    save(f"{prefix}.meta.json", json.dumps(meta))
    save(f"{prefix}.idx", pairs.astype(index_dtype).tobytes())
    return save(f"{prefix}.bin", np.concatenate(documents).astype(dtype).tobytes())
