model: {type: "resnet.py:ResNet"}
task: {type: "resnet.py:Classify"}
data:
  train: {type: "resnet.py:Shapes", size: 1024, augment: true}
  validation: {type: "resnet.py:Shapes", size: 200}
batch: {size: 32}
epochs: 4
optimizer: {type: sgd, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {type: "torch.optim.lr_scheduler:OneCycleLR", max_lr: 0.2}
log: {every: 32}
