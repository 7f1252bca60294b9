"""Models of `transformers` to compare with."""

from copy import deepcopy

import torch
import transformers


def random_decoder(family, sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **deepcopy(sizes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # The usual start has biases of 0 and norms of 1, which hide mix-ups.
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model
