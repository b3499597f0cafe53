"""A pretrained model, trained further on conversations."""
