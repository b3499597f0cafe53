# Trains a Belief State Transformer to find paths in star graphs, in minutes on a laptop. Set
# model.kind=forward to see a next-token model stay at chance.
vars:
  arms: 2
  path_length: 4
  labels: 10
  held_out: 0.1
model:
  type: oarlock.recipes.bst:network
  vocabulary: ${facts.vocabulary}
  end_of_text: ${facts.end_of_text}
  length: ${facts.length}
  context_length: ${facts.context_length}  # The graph is given, and only the path is predicted.
  packed: false  # Each sample is one whole graph, so attention needs no mask.
  min_gap: 2
  width: 48
  depth: 6
  backward_depth: 1
  heads: 2
  hidden: 32
  qk_norm: false
  head_hidden: 128
  rotary_base: 100
  init_std: 0.1
  embedding_std: 1
task:
  type: oarlock.recipes.stargraph:FindThePath
  tokenizer: ${facts.tokenizer}
  example: ${facts.prompt}
data:
  train: &graphs
    type: oarlock.recipes.stargraph:star_graphs
    arms: ${vars.arms}
    path_length: ${vars.path_length}
    labels: ${vars.labels}
    held_out: ${vars.held_out}
  validation:
    <<: *graphs
    split: validation
batch: {size: 64}
steps: 8000
optimizer:
  type: muon  # Muon leaves this task's long plateaus sooner than AdamW does.
  adjust_lr_fn: match_rms_adamw
  lr: 5e-3
  betas: [0.9, 0.98]
  weight_decay: 0.1
parameter_groups:
  - {name: norms, ndim: [0, 1], weight_decay: 0}
schedule: {type: warmup_stable_decay, warmup: 0.01, decay: 0.2}
clip: 1.0
precision: auto
log: {every: 100}
evaluate: {every: 500}
