"""Random weights as files, for benchmarks in which reading them is timed too."""

import json

import torch
from safetensors.torch import save_file


def save_random(checkpoint, folder):
    """Write a `RandomCheckpoint` in bfloat16, one file for each weight."""
    shapes = {name: weight.shape for name, weight in checkpoint.skeleton.named_parameters()}
    like = torch.empty(0, dtype=torch.bfloat16)
    checkpoint.config.save_pretrained(folder)
    for name, shape in shapes.items():
        save_file({name: checkpoint.tensor(name, shape, like)}, folder / name)
    index = {"weight_map": {name: name for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
