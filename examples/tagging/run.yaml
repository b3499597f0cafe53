model: {type: "tagger.py:bert"}
task: {type: own_loss, labels: labels}    # Weights the model's mean by its scored labels.
data:
  train: {type: "tagger.py:Sentences", size: 2000}
  validation: {type: "tagger.py:Sentences", size: 200}
  collate: {type: "tagger.py:pad"}
batch: {size: 32}
steps: 60
optimizer: {type: adamw, lr: 3e-3}
log: {every: 20}
