# Trains a pretrained model on the preference pairs in data.path, or else on UltraFeedback. A sample
# is a pair. To start from another model, set init_from.
extends: finetune
task: null  # Clears the task block of finetune.
task.type: oarlock.recipes.dpo:DPO
task.tokenizer: ${facts.tokenizer}
task.prompt: A box holds 12 eggs. How many eggs are in 3 boxes?
data:
  train: {type: "oarlock.recipes.dpo:Pairs"}
  collate: {type: "oarlock.text:collate_groups"}
batch: {size: 16, micro: 2}
optimizer: {lr: 1e-6}
evaluate: {samples: null}
