# Trains a pretrained model further, on text. The model and its tokenizer are those of init_from.
extends: lm
init_from:
  path: HuggingFaceTB/SmolLM2-135M
  unexpected: ["**.rotary_emb.inv_freq"]  # Older files hold this table.
meta_device: true
vars: {length: 512, tokenizer: "${init_from.path}"}
model: null  # None of the sizes of lm stays.
model.type: oarlock.text:language_model
model.source: ${init_from.path}
model.length: ${vars.length}
task: {tokenizer: "${vars.tokenizer}", length: null, prompt: null, sample_tokens: 64, chat: null}
batch: {size: 16, micro: 4}
steps: 200
optimizer: {lr: 1e-4, weight_decay: 0}
log: {every: 10}
evaluate: {every: 100}
