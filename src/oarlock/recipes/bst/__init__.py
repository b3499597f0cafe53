"""The Belief State Transformer (Hu et al., arXiv 2410.23506), and its baselines."""
