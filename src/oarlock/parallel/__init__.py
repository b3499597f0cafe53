"""Splits a plain `nn.Module` over the ranks of a mesh, and sums its gradients.

Each axis of the mesh has a module:

- `data_parallel` (`mesh.replicate`): ranks hold the same weights, and all-reduce the gradients.
- `fsdp` (`mesh.shard`): each rank holds a shard of every weight, gradient and optimizer state.
  `fsdp_unit`, `weight_proxy` and `weight_writes` let a model use and change its weights anywhere.
- `splitting` (`mesh.tensor` and `mesh.context`): each rank has some columns or rows of the linear
  layers, or a part of every sequence.
- `pipeline` (`mesh.pipeline`): each rank holds some of the layers.
- `expert_parallel` (`mesh.expert`): each rank holds some experts of a mixture of experts.
  `library_experts` does that for the models of `transformers`.
- `tables` and `table_lookup`: each rank holds some rows of a large embedding table.

The other modules serve several axes:

- `plan` finds the blocks and reads the user's plan, and `trial` serves the axes' trial runs.
- `gradients` sums the gradients over all axes, and `overlap` starts those sums early.
- `meta`, `sharded_init` and `tiled_init` build a model that is too large for one rank.
- `compile_and_recompute` applies `torch.compile` and activation checkpointing to each block.
- `batch_norm` keeps batch norm the same on every layout, and
  `buffers` tracks changes to a model's buffers.
"""
