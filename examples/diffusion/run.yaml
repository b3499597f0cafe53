model: {type: "denoise.py:Denoiser"}
task: {type: "denoise.py:Denoise"}
data:
  train: {type: "denoise.py:Ring", size: 10000}
  validation: {type: "denoise.py:Ring", size: 1000}
batch: {size: 128}
steps: 1500
optimizer: {type: adamw, lr: 1e-2}
ema: {decay: 0.99, warmup: true}
log: {every: 250}
evaluate: {every: 500}
