# The Belief State Transformer for TinyStories, at the sizes of its authors. It trains on every
# pair of a prefix and a suffix, and needs GPUs.
extends: bst
vars: {length: 256, tokenizer: "bpe:1000"}
model: {width: 768, depth: 8, heads: 8, hidden: 2048, pair_rate: 1}
task: {prompt: Once upon a time, goal: " They lived happily ever after.", sample_tokens: 200}
data:
  train: {type: "oarlock.recipes.tinystories:Stories"}
batch: {size: 256, micro: 32}
epochs: 1
optimizer: {lr: 3e-4}
precision: bf16
compile: true
log: {every: 10}
checkpoint: {every: 1000}
