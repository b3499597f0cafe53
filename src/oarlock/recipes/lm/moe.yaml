# The demo's decoder with 8 experts in each block, of which a token uses 2 and a shared one.
extends: lm
model: {hidden: 128, experts: 8, top_k: 2, shared_expert: true}
