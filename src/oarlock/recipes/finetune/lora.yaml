# Trains adapters beside the blocks' linear layers. Checkpoints hold only those.
extends: finetune
lora: {rank: 16}
optimizer: {lr: 5e-4}
checkpoint: {only_trainable: true}
