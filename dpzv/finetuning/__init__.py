"""One party fine-tunes a language model. Vertical training never imports this."""
