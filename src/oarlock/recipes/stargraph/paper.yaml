# The star-graph task at the sizes of the Belief State Transformer's authors: 5 arms, paths of 5
# nodes, and 50 labels. It needs a GPU.
extends: stargraph
vars: {arms: 5, path_length: 5, labels: 50}
model:
  width: 768
  depth: 6
  backward_depth: 6
  heads: 8
  hidden: 2048
  head_hidden: 4096
  rotary_base: 10000
  init_std: 0.02
  embedding_std: 0.02
batch: {size: 256}
steps: 100000
optimizer: {type: adamw, lr: 1e-4}
parameter_groups:
  - {name: norms, ndim: [0, 1], weight_decay: 0}
precision: bf16
compile: true
evaluate: {every: 1000}
checkpoint: {every: 5000}
