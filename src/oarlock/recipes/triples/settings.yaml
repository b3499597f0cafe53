# Learns ComplEx embeddings of a knowledge graph, from train.txt, valid.txt and test.txt in
# data.path. Each end of an edge is scored by a softmax over all entities.
vars: {held_out: 0.02}
model:
  type: oarlock.graph:Embeddings
  graph: ${facts.graph}
  width: 256
  scoring: complex
  reciprocal: true
  negatives: all
  penalty: 0.01
  init_std: 1e-3
task:
  type: oarlock.graph:PredictLinks
  negatives: ${model.negatives}
  graph: ${facts.graph}
data:
  train: {type: "oarlock.graph:Edges", held_out: "${vars.held_out}"}
  validation:
    type: oarlock.graph:HeldOut
    graph: ${facts.graph}
batch: {size: 512}
epochs: 15
optimizer: {type: adagrad, lr: 0.1}
log: {every: 100}
evaluate: {every: 500}
