# Reaches the validation loss of nanoGPT's CPU run, 1.88, as fast as it can, with a smaller model
# and the Muon optimizer.
extends: shakespeare
model: {width: 64, depth: 2, heads: 2, hidden: 128, tied: false}
batch: {size: 24}
steps: 320
optimizer:
  type: muon
  lr: 1.5e-2
  adjust_lr_fn: match_rms_adamw
  momentum: 0.85
  betas: [0.9, 0.95]
  weight_decay: 0
schedule: {warmup: 0.03, decay: 0.7, end: 0.05}
log: {every: 40}
