model: {type: "clicks.py:Clicks"}
task: {type: "clicks.py:Score"}    # It needs the `metrics` extra.
data:
  train: {type: "clicks.py:Impressions", size: 10000}
  validation: {type: "clicks.py:Impressions", size: 1000}
  collate: {type: "clicks.py:collate"}
batch: {size: 128}
steps: 120
optimizer: {type: adamw, lr: 1e-2}
tables:
  - {optimizer: rowwise_adagrad, lr: 0.2}
log: {every: 30}
