"""A real run of a tiny Llama in plain torch, with a save every few steps."""

import torch

from support import models

SPIKED_LAYER = "model.layers.2"


def train(folder, steps=80, every=10, spike_at=None, seed=0):
    """Gives the saves' folders. A spike multiplies one layer's gradients in a few steps, as a bad kernel would."""
    model = models.tiny("llama").train()
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=1e-3, betas=(0.9, 0.95))
    generator = torch.Generator().manual_seed(seed)
    saves = []
    for step in range(1, steps + 1):
        ids = (torch.randint(40, (8, 1), generator=generator) + 3 * torch.arange(12)) % models.TOKENS
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        if spike_at and spike_at <= step < spike_at + 2:
            for parameter in model.get_submodule(SPIKED_LAYER).parameters():
                parameter.grad *= 40
        optimizer.step()
        if step % every == 0:
            saves.append(folder / f"step-{step}")
            model.config.save_pretrained(saves[-1])
            torch.save(model.state_dict(), saves[-1] / "pytorch_model.bin")
            torch.save(optimizer.state_dict(), saves[-1] / "optimizer.pt")
            torch.save({"step": step}, saves[-1] / "client_state.pt")
    return saves
