# Trains a character-level model on tiny Shakespeare, within the budget of nanoGPT's CPU run: 2,000
# steps of 12 sequences of 64 characters, and fewer than 804,096 parameters.
extends: lm
vars: {length: 64, tokenizer: characters, held_out: 0.1}
model: {hidden: 344, tied: true}
data:
  train: {type: "oarlock.recipes.shakespeare:Plays", stride: 1}
batch: {size: 12}
steps: 2000
optimizer: {lr: 2e-3, betas: [0.9, 0.99]}
log: {every: 100}
evaluate: {every: 500}
