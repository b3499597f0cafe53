# Trains a pretrained model on rewards for its own completions of the prompts in data.path, or else
# of generated sums. A sample is a prompt.
extends: finetune
task: null  # Clears the task block of finetune.
task.type: oarlock.recipes.grpo:GRPO
task.tokenizer: ${facts.tokenizer}
task.reward: {type: "oarlock.recipes.grpo:exact_answer"}
task.num_generations: 8
task.max_completion_length: 256
data:
  train: {type: "oarlock.recipes.grpo:Questions"}
  collate:
    type: oarlock.recipes.grpo:collate
    num_generations: ${task.num_generations}
    max_completion_length: ${task.max_completion_length}
    length: ${vars.length}
batch: {size: 8, micro: 1}
optimizer: {lr: 1e-6}
log: {every: 1}
evaluate: {every: 50, samples: null}
