"""Adapters that PEFT makes."""

import models
import peft
import torch


def peft_adapter(name, path, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=5, lora_alpha=7, init_lora_weights=False, **settings)
    model = peft.get_peft_model(models.load(models.folder(name)), config).eval()
    model.save_pretrained(path)
    return model
