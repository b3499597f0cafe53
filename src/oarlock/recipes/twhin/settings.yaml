# Learns TwHIN embeddings of the typed edges in data.path. Without data.path, it trains on a
# generated graph of users, posts and topics that form communities.
vars: {held_out: 0.02}
model:
  type: oarlock.graph:Embeddings
  graph: ${facts.graph}
  width: 128
  scoring: translation
  negatives: both  # Other entities of the batch, and entities drawn at random.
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
    candidates: 100000  # Ranks each true entity among at most this many.
batch: {size: 1024}
epochs: 5
optimizer: {type: adagrad, lr: 0.01}
tables:
  - {optimizer: rowwise_adagrad, lr: 0.05}
log: {every: 50}
evaluate: {every: 10000}
