# A language model of the shape of Llama 3.2 1B. The size in the name is for a vocabulary
# of 128,000.
extends: lm-125m
vars: {length: 2048}
model: {width: 2048, depth: 16, heads: 32, kv_heads: 8, hidden: 8192, rotary_base: 500000}
batch: {size: 256, micro: 4}
steps: 40000
optimizer: {lr: 5e-4}
