# Trains a small Belief State Transformer on the text in data.path. Without data.path, it trains on
# the source of Python's standard library. Set model.kind to forward or fim to train a baseline.
vars:
  length: 32
  tokenizer: bytes
  held_out: 0.02
model:
  type: oarlock.recipes.bst:network
  vocabulary: ${facts.vocabulary}
  end_of_text: ${facts.end_of_text}
  length: ${vars.length}
  width: 96
  depth: 2
  heads: 4
  pair_rate: 0.2  # The share of the pairs of a prefix and a suffix to train on.
task:
  type: oarlock.recipes.bst:FillTheGap
  tokenizer: ${facts.tokenizer}
  prompt: ${facts.prompt}
  sample_tokens: 100
data:
  train:
    type: oarlock.text:Corpus
    length: ${vars.length}
    tokenizer: ${vars.tokenizer}
    held_out: ${vars.held_out}
  validation:
    type: oarlock.text:HeldOut
    corpus: ${facts.corpus}
batch: {size: 24}
steps: 1200
optimizer: {type: adamw, lr: 4e-3, betas: [0.9, 0.95], weight_decay: 0.1}
parameter_groups:
  - {name: norms, ndim: [0, 1], weight_decay: 0}
schedule: {type: warmup_stable_decay, warmup: 0.05, decay: 0.4, end: 0.02}
clip: 1.0
precision: auto
log: {every: 25}
evaluate: {every: 600, samples: 512}
