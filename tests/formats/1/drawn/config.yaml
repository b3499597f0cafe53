# The resolved settings of an Oarlock run.
imports: []
vars: {}
ds_config: null
model:
  type: formats.model:frozen_start
task:
  type: formats.model:Task
companions:
  start:
    model: null
    init_from: null
    weight_map: []
    precision: null
    meta_device: false
    plan:
      blocks: null
      columns: null
      rows: null
      parts: null
      vocabulary: null
      sequence_parallel: null
      chain: null
      sequence_fields: null
data:
  train:
    type: formats.model:Pairs
  validation:
    type: formats.model:Pairs
    size: 3
  predict: null
  path: null
  shuffle: true
  collate: null
  workers: null
  prefetch: 2
  share: false
  pin_memory: true
  readers: null
batch:
  size: 4
  micro: null
steps: 3
epochs: null
seed: 0
optimizer:
  type: adamw
  lr: 0.1
parameter_groups: []
tables: []
freeze: []
lora: null
schedule: null
clip: null
ema: null
sync_batch_norm: false
precision: fp64
loss_scale:
  initial: 65536.0
  growth_every: 2000
tf32: false
deterministic: false
compile: false
recompute: false
meta_device: true
mesh:
  replicate: null
  shard: 1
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
  every: 2
  progress_bar: true
  trackers: []
  wait_for_trackers: 60
  statistics: []
  peak_flops: null
  origin: false
  source_megabytes: 10
profile:
  steps: []
  every: null
  length: 1
  ranks: null
  memory: false
  shapes: false
  stacks: false
evaluate:
  every: 3
  samples: null
  weights: null
checkpoint:
  every: null
  minutes: 30
  keep: 3
  keep_steps: []
  keep_lowest: null
  keep_highest: null
  only_trainable: true
  path: null
resume:
  accept: []
guard:
  most_skipped: 10
  spike: 100.0
  window: 50
  rollback: null
  most_rollbacks: 10
  pass_over: []
timeout:
  start: 7200
  step: 600
  run: null
init_from: null
weight_map: []
runtime:
  device: cpu
  threads: null
  collect_garbage_every: 100
  cpu:
    keep_freed_memory: true
    huge_pages: true
    shared_memory: true
    widen_products: true
    banded_attention: true
    tiled_loss: true
    direct_adam: true
    plain_scalars: true
