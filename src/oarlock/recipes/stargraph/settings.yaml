# Trains a Belief State Transformer to find paths in star graphs, in a minute on a laptop. Set
# model.kind=forward to see a next-token model stay at chance.
vars:
  arms: 2
  path_length: 4
  labels: 16
  held_out: 0.1
model:
  type: oarlock.recipes.bst:network
  vocabulary: ${facts.vocabulary}
  end_of_text: ${facts.end_of_text}
  length: ${facts.length}
  context_length: ${facts.context_length}  # The graph is given, and only the path is predicted.
  packed: false  # Each sample is one whole graph, so attention needs no mask.
  min_gap: 2
  width: 64
  depth: 1
  backward_depth: 1
  neighbours: 2  # Each token sees the other node of its edge from the start.
  loops: 5  # One block makes all the lookups along a path.
  heads: 4
  hidden: 8
  qk_norm: true
  head_hidden: 128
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
steps: 1250
optimizer:
  type: muon
  adjust_lr_fn: match_rms_adamw
  lr: 2e-2
  momentum: 0.9
  betas: [0.9, 0.98]
  weight_decay: 0.01
parameter_groups:
  # The norms of queries and keys set how sharp attention is. A low rate keeps it soft, so that the
  # heads that serve the next-token shortcut can still learn the way back from the goal.
  - {name: norms, ndim: [0, 1], lr: 1e-3, weight_decay: 0}
schedule: {type: warmup_stable_decay, warmup: 0.02, decay: 0.3}
clip: 1.0
precision: auto
log: {every: 100}
evaluate: {every: 250}
