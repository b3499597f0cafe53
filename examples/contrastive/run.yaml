model: {type: "towers.py:Towers", words: "${facts.words}"}
task: {type: "towers.py:Match"}
data:
  train: {type: "towers.py:Squares", size: 10000}
  validation: {type: "towers.py:Squares", size: 512}
batch: {size: 128, micro: 32}
steps: 150
optimizer: {type: adamw, lr: 1e-2}
log: {every: 50}
