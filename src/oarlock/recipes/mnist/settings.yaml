# A perceptron on the IDX files in data.path, or else on MNIST, downloaded.
model:
  type: oarlock.recipes.mnist:Perceptron
  pixels: ${facts.pixels}
  classes: ${facts.classes}
task:
  type: oarlock.recipes.mnist:classify
data:
  train: {type: "oarlock.recipes.mnist:Digits"}
  validation: {type: "oarlock.recipes.mnist:Digits", split: test}
batch: {size: 120}
epochs: 8
optimizer: {type: adamw, lr: 2e-3}
schedule: {type: warmup_cosine}
log: {every: 100}
evaluate: {every: 500}
