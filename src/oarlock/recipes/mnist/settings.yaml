# Trains a perceptron on the IDX files in data.path. Without data.path, it downloads MNIST.
# Each `type` names a class or a function, and the keys beside it are its arguments.
model:
  type: oarlock.recipes.mnist:Perceptron
  pixels: ${facts.pixels}  # Facts are values that the training dataset publishes.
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
