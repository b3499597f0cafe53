model: plain_models.py:convolutions
task: plain_models.py:classify
data: {train: "plain_models.py:Images"}
batch: {size: 32}
steps: 100
optimizer: {type: sgd, lr: 0.1, momentum: 0.9}
