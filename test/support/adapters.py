"""Adapters that the real peft library trains and saves."""

import copy

import torch
from peft import LoraConfig, get_peft_model


def save_adapter(model, folder, **options):
    torch.manual_seed(0)
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(r=4, lora_alpha=8, **options))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    # peft can find the embeddings of the Thinker, but not those of the whole model.
    adapted.save_pretrained(folder, save_embedding_layers="auto" if hasattr(model, "lm_head") else False)
    return folder
