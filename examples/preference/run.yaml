model: {type: "dpo.py:Policy"}
companions:
  reference: {}    # The model as it starts.
task: {type: "dpo.py:Prefer"}
data:
  train: {type: "dpo.py:Pairs", size: 2000}
  validation: {type: "dpo.py:Pairs", size: 200}
batch: {size: 32}
steps: 100
optimizer: {type: adamw, lr: 1e-2}
log: {every: 25}
