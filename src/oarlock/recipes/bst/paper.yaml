# The Belief State Transformer for TinyStories, with the settings that its authors published. It
# trains on every pair of a prefix and a suffix, and needs GPUs.
extends: bst
vars:
  length: 255  # A sample also has the token after these, which makes the authors' 256.
  tokenizer: "bpe:1000"
model:
  width: 768
  depth: 8
  heads: 8
  hidden: 2048
  qk_norm: false
  pair_rate: 1
  loss_mean: sequences
task:
  prompt: Once upon a time
  goal: " They lived happily ever after."
  mode: greedy
  sample_tokens: 200
  goal_score: infill
data:
  train: {type: "oarlock.recipes.tinystories:Stories"}
batch: {size: 256, micro: 32}
steps: 100000
optimizer: {lr: 3e-4}
# The authors' cosine would reach 2e-4 at step 600,000, so the run sees only its first sixth.
schedule:
  type: torch.optim.lr_scheduler:CosineAnnealingLR
  T_max: 600000
  eta_min: 2e-4
precision: bf16
compile: true
log: {every: 10}
evaluate: {every: 1000, samples: null}
checkpoint: {every: 1000}
