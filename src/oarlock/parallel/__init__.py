"""Splits a plain `nn.Module` over the ranks of a mesh, and sums its gradients.

Each axis of the mesh has a module:

- `data_parallel` (`mesh.replicate`): ranks hold the same weights, and all-reduce the gradients.
- `fsdp` (`mesh.shard`): each rank holds a shard of every weight, gradient and optimizer state.
  `fsdp_unit`, `weight_proxy` and `weight_writes` let a model use and change its weights anywhere.
- `tensor_parallel` (`mesh.tensor`): linear layers are split by columns or rows. With
  `sequence_parallel`, the activations between those layers are split too.
- `pipeline` (`mesh.pipeline`): each rank holds some of the layers.
- `context_parallel` (`mesh.context`): each rank has a part of every sequence.
- `expert_parallel` (`mesh.expert`): each rank holds some experts of a mixture of experts.
  `library_experts` does that for the models of `transformers`.
- `tables` and `table_lookup`: each rank holds some rows of a large embedding table.

The other modules serve several axes:

- `plan` finds the modules that the axes act on, and `trial` tests a layout on a copy of the model.
- `gradients` sums the gradients over all axes, and `overlap` starts those sums early.
- `meta`, `sharded_init` and `tiled_init` build a model that is too large for one rank.
- `compile_and_recompute` applies `torch.compile` and activation checkpointing to each block.
- `batch_norm` keeps batch norm the same on every layout, and
  `buffers` tracks changes to a model's buffers.
"""
