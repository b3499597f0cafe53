"""Made-up digits, in MNIST's files."""

import gzip
import hashlib
import struct
from pathlib import Path

import torch


def idx(tensor):
    header = bytes([0, 0, 8, tensor.ndim]) + struct.pack(f">{tensor.ndim}I", *tensor.shape)
    return header + tensor.to(torch.uint8).numpy().tobytes()


def write_digits(folder, compress=True):
    """Noise, with a bright row at the label."""
    Path(folder).mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    contents = {}
    for prefix, size in (("train", 600), ("t10k", 101)):
        labels = torch.randint(10, (size,), generator=generator)
        images = torch.randint(100, (size, 28, 28), generator=generator)
        images[torch.arange(size), labels] = 255
        contents[f"{prefix}-images-idx3-ubyte"] = idx(images)
        contents[f"{prefix}-labels-idx1-ubyte"] = idx(labels)
    for name, content in contents.items():
        file = Path(folder, name + ".gz" * compress)
        file.write_bytes(gzip.compress(content, 1) if compress else content)
    return {name: hashlib.md5(content).hexdigest() for name, content in contents.items()}
