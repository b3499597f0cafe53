# A language model of the size of GPT-2, for one GPU. It has 125 million parameters with a
# vocabulary of 50,000.
extends: lm
vars: {length: 1024, held_out: 0.005}
model: {width: 768, depth: 12, heads: 12, hidden: 2048, tied: true}
batch: {size: 256, micro: 16}
steps: 10000
optimizer: {lr: 1e-3}
precision: bf16
compile: true
log: {every: 10}
evaluate: {every: 500}
checkpoint: {every: 1000}
