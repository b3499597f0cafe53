# Trains a small decoder, with one token for each byte, on the text in data.path. Without data.path,
# it trains on the source of Python's standard library.
vars:  # Values that several blocks below share.
  length: 128
  tokenizer: bytes
  held_out: 0.02
model:
  type: oarlock.text:Decoder
  vocabulary: ${facts.vocabulary}
  length: ${vars.length}
  width: 128
  depth: 4
  heads: 4
  qk_norm: true
task:
  type: oarlock.text:NextToken
  tokenizer: ${facts.tokenizer}
  prompt: ${facts.prompt}
  chat: false
  length: ${vars.length}
data:
  train:
    type: oarlock.text:Corpus
    length: ${vars.length}
    tokenizer: ${vars.tokenizer}
    held_out: ${vars.held_out}
  validation:
    type: oarlock.text:HeldOut
    corpus: ${facts.corpus}
batch: {size: 16}
steps: 600
optimizer: {type: adamw, lr: 4e-3, betas: [0.9, 0.95], weight_decay: 0.1}
parameter_groups:
  - {name: norms, ndim: [0, 1], weight_decay: 0}
schedule: {type: warmup_stable_decay, warmup: 0.05, decay: 0.4, end: 0.02}
clip: 1.0
precision: auto
sharding: {gather_in: compute}
log: {every: 25}
evaluate: {every: 300}
