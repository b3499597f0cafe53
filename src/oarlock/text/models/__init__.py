"""Language models, and the `transformers` files that describe them.

There are two kinds of model. `decoder.Decoder` is Oarlock's own, the native decoder, which supports
every parallel axis. `causal_lm.CausalLM` wraps any causal model of `transformers` as it is.
`pretrained.language_model` reads a `config.json` and chooses between them.
"""
