# A demonstration for a laptop: SmolLM2-135M learns to answer sums with nothing but the number.
extends: grpo
task: {max_completion_length: 4}
vars: {held_out: 0.13}
batch: {size: 8, micro: null}
epochs: null
steps: 60
optimizer: {lr: 2e-5}
evaluate: {every: 20}
