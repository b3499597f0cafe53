# Trains low-rank adapters on preference pairs. The reference is the model without its adapters.
extends: dpo
lora: {rank: 16}
optimizer: {lr: 1e-5}
checkpoint: {only_trainable: true}
