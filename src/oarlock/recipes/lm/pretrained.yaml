# Continues the training of a pretrained model on plain text. init_from names the model, and gives
# its tokenizer too.
extends: lm
init_from:
  path: HuggingFaceTB/SmolLM2-135M
  unexpected: ["**.rotary_emb.inv_freq"]  # Older files hold this table, which is not needed.
meta_device: true
vars: {length: 512, tokenizer: "${init_from.path}"}
model: null  # Clears the model block of lm, whose sizes do not apply here.
model.type: oarlock.text:language_model
model.source: ${init_from.path}
model.length: ${vars.length}
task: {tokenizer: "${vars.tokenizer}", length: null, prompt: null, sample_tokens: 64, chat: null}
batch: {size: 16, micro: 4}
steps: 200
optimizer: {lr: 1e-4, weight_decay: 0}
log: {every: 10}
evaluate: {every: 100}
