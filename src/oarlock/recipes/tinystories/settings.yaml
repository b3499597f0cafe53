# Trains a model of 1.4 million parameters on 2 million tokens of TinyStories, which takes a few
# minutes on a laptop.
extends: lm
vars: {length: 256, tokenizer: "bpe:4096"}
model: {tied: true}
task: {prompt: Once upon a time, sample_tokens: 120}
data:
  train: {type: "oarlock.recipes.tinystories:Stories"}
steps: 500
evaluate: {every: 250, samples: 256}
