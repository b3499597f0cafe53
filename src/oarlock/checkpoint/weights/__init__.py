"""Reads and writes a model's weights by name, in the formats that other programs use.

Begin with `sources.WeightSource`, a set of named tensors that are read on demand. A conversion
wraps one source in another, so that the whole model never has to be in memory. `init_from` and
exports both build such a chain.

- Where weights come from: `sources` reads safetensors files and checkpoints, and `hub` downloads.
- How they are converted: `weight_map` applies the user's rules, `transformers_format` applies those
  of `transformers` (with the help of `lazy`), and `adapters` handles LoRA. `model_files` chooses
  the conversion that a model asks for.
- How they are written: `safetensors_writer` writes an export, and `row_ids` adds embedding tables
  as Parquet.
"""
