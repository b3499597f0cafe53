"""Settings files, as a user would keep them."""

from pathlib import Path

from support.device import DEVICE

MODELS = Path(__file__).with_name("models.py")

RUN = f"""\
model: {{type: "{MODELS}:Transformer", dropout: 0.1}}
task: {{type: "{MODELS}:token_loss"}}
data:
  train: {{type: "{MODELS}:Sequences"}}
  validation: {{type: "{MODELS}:Sequences", size: 9, seed: 1}}
batch: {{size: 12}}
steps: 4
log: {{every: 1}}
runtime: {{device: {DEVICE}}}
"""


def write(path, text=RUN):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path.absolute()
