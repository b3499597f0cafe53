# Fine-tunes with LoRA: trains low-rank adapters beside the linear layers of the blocks, and freezes
# the rest. Checkpoints hold only the adapters.
extends: finetune
lora: {rank: 16}
optimizer: {lr: 5e-4}
checkpoint: {only_trainable: true}
