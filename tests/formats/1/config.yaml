# The resolved settings of an Oarlock run.
imports: []
vars: {}
model:
  type: support.models:perceptron
task:
  type: support.models:squared_error
data:
  train:
    type: support.models:Points
  validation: null
  path: null
  shuffle: false
  collate: null
  workers: null
  prefetch: 2
  share: false
  pin_memory: true
batch:
  size: 8
  micro: null
steps: 4
epochs: null
seed: 0
optimizer:
  type: adamw
parameter_groups: []
freeze: []
schedule: null
clip: null
precision: fp64
loss_scale:
  initial: 65536.0
  growth_every: 2000
tf32: false
deterministic: false
compile: false
recompute: false
meta_device: false
mesh:
  replicate: null
  shard: 2
  tensor: 1
  pipeline: 1
  context: 1
  expert: 1
sharding:
  keep_gathered: false
  offload: false
  gather_in: master
plan:
  blocks: null
  columns: null
  rows: null
  parts: null
  vocabulary: null
  sequence_parallel: null
  chain: null
  sequence_fields: null
pipeline:
  schedule: 1f1b
  stages_per_rank: null
  cuts: null
log:
  every: 4
evaluate:
  every: null
  samples: null
checkpoint:
  every: null
  minutes: 30
  keep: 3
  keep_steps: []
  keep_lowest: null
  keep_highest: null
  only_trainable: false
  path: null
resume:
  accept: []
init_from: null
weight_map: []
runtime:
  device: cpu
  threads: null
  collect_garbage_every: 100
