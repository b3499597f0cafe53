# Trains low-rank adapters on rewards. With task.beta, the reference is the model without them.
extends: grpo
lora: {rank: 16}
optimizer: {lr: 1e-5}
checkpoint: {only_trainable: true}
