model: {type: "net.py:Net", width: 32}
task: {type: "net.py:fit"}
data:
  train: {type: "net.py:Ripples", size: 10000}
  validation: {type: "net.py:Ripples", size: 500}
batch: {size: 64}
steps: 600
optimizer: {type: adamw, lr: 1e-2}
schedule: {type: warmup_cosine}
log: {every: 100}
