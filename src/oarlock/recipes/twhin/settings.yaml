# TwHIN, on the typed edges in data.path, or else on a generated graph with planted communities.
vars: {held_out: 0.02}
model:
  type: oarlock.graph:Embeddings
  graph: ${facts.graph}
  width: 128
  scoring: translation
  negatives: both
  init_std: 0.01
task:
  type: oarlock.graph:PredictLinks
  negatives: ${model.negatives}
  graph: ${facts.graph}
  loss: logistic
data:
  train: {type: "oarlock.graph:Edges", held_out: "${vars.held_out}"}
  validation:
    type: oarlock.graph:HeldOut
    graph: ${facts.graph}
    candidates: 100000
batch: {size: 1024}
epochs: 5
optimizer: {type: adagrad, lr: 0.01}
tables:
  - {optimizer: rowwise_adagrad, lr: 0.05}
log: {every: 50}
evaluate: {every: 10000}
