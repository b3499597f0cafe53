# Fine-tunes a pretrained model on the chat or instruction data in data.path, or else on Capybara.
# To start from another model, set init_from.
extends: lm-pretrained
init_from: HuggingFaceTB/SmolLM2-135M-Instruct
vars: {length: 1024}
task:
  tokenizer: ${facts.tokenizer}  # It has the chat template that the data was formatted with.
  prompt: A box holds 12 eggs. How many eggs are in 3 boxes?
data:
  train: {type: "oarlock.recipes.finetune:Conversations"}
epochs: 1
optimizer: {lr: 5e-5}
evaluate: {every: 100, samples: 256}
