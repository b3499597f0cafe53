model: {type: "gan.py:Gan"}
task: {type: "gan.py:wasserstein"}
data:
  train: {type: "gan.py:Ring", size: 20000}
  validation: {type: "gan.py:Ring", size: 2000}
batch: {size: 256}
steps: 6000
optimizer: {type: adam, lr: 3e-3, betas: [0.5, 0.9]}
schedule: {type: warmup_cosine, warmup: 0}
updates:
  critic: {match: critic}
  generator: {match: generator, every: 2}
log: {every: 300}
