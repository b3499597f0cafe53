# Trains a pretrained model on chat or instruction data. init_from names any other model.
extends: lm-pretrained
init_from: HuggingFaceTB/SmolLM2-135M-Instruct
vars: {length: 1024}
task:
  tokenizer: ${facts.tokenizer}  # With the template that the data went through.
  prompt: A box holds 12 eggs. How many eggs are in 3 boxes?
data:
  train: {type: "oarlock.recipes.finetune:Conversations"}
epochs: 1
optimizer: {lr: 5e-5}
evaluate: {every: 100, samples: 256}
