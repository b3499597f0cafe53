# A language model of the shape of Llama 3.1 8B. The size in the name is for a vocabulary
# of 128,000. Run it with mesh.shard=8 or more.
extends: lm-1b
vars: {length: 8192}
model: {width: 4096, depth: 32, hidden: 14336, tied: false}
batch: {size: 256, micro: 1}
steps: 80000
optimizer: {lr: 3e-4}
meta_device: true
recompute: true
