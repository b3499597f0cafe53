# The small language model as a mixture of experts. Each block has 8 routed experts, of which a
# token uses 2, and one shared expert that every token uses.
extends: lm
model: {hidden: 128, experts: 8, top_k: 2, shared_expert: true}
