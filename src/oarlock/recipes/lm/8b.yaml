# The shape of Llama 3.1 8B. Give it mesh.shard=8 or more. The name counts a vocabulary of 128,000.
extends: lm-1b
vars: {length: 8192}
model: {width: 4096, depth: 32, hidden: 14336, tied: false}
batch: {size: 256, micro: 1}
steps: 80000
optimizer: {lr: 3e-4}
meta_device: true
recompute: true
