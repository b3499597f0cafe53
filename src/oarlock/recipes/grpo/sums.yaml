# A demonstration for a laptop: SmolLM2-135M learns to answer sums with nothing but the number.
extends: grpo
task: {max_completion_length: 6}
vars: {held_out: 0.13}
batch: {size: 8, micro: null}
epochs: null
steps: 30
optimizer: {lr: 4e-6}
evaluate: {every: 15}
