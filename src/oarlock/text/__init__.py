"""What the language recipes share: corpora, tokenizers, decoder blocks and generation."""
