# The star-graph task with the settings that the Belief State Transformer's authors published: 5
# arms, paths of 5 nodes, and 50 labels. It needs a GPU.
extends: stargraph
vars: {arms: 5, path_length: 5, labels: 50}
model:
  width: 768
  depth: 6
  backward_depth: 6
  heads: 8
  hidden: 2048
  head_hidden: 4096
  neighbours: 0
  loops: 1
  qk_norm: false
  rotary_base: 10000
  init_std: 0.02
  embedding_std: 0.02
  loss_mean: sequences
data:
  validation: {count: 51200}
batch: {size: 256}
steps: 5000
optimizer: {type: adamw, lr: 1e-4, betas: [0.9, 0.95], weight_decay: 0}
parameter_groups: []
schedule: {type: constant}
clip: null
precision: bf16
compile: true
log: {every: 1}
evaluate: {every: 2000}
checkpoint: {every: 2000}
