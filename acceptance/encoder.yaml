model: plain_models.py:Encoder
task: plain_models.py:fill_in
data: {train: "plain_models.py:Masked"}
batch: {size: 16}
steps: 100
