"""The built-in recipes, which `oarlock train NAME` runs.

A recipe is a YAML file in a folder here. `lm/settings.yaml` is the recipe `lm`, and every other
YAML file is a variant, so `lm/8b.yaml` is the recipe `lm-8b`. The folder also holds any model,
dataset or task that only this recipe needs. Recipes use nothing but Oarlock's public API, so you
can copy one as the start of your own project.

    mnist                       A perceptron. The smallest complete recipe: read it first.
    lm                          A decoder language model. Its code is in `oarlock.text`.
    shakespeare, tinystories    The `lm` model on two well-known corpora.
    finetune                    A pretrained model, trained further on conversations.
    dpo                         A pretrained model, trained on pairs of better and worse answers.
    grpo                        A pretrained model, trained on rewards for its own answers.
    triples, twhin              Graph embeddings. Their code is in `oarlock.graph`.
    bst                         The Belief State Transformer, which has a training loss of its own.
    stargraph                   The Belief State Transformer on a path-finding task.
"""
