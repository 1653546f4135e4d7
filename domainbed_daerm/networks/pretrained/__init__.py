"""Where pretrained networks come from: timm, transformers, and the checkpoints of training scripts."""
