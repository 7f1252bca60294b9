"""Megatron Core's checkpoints: a `torch.save` file for each tensor and pipeline rank."""
