"""What PyTorch jobs save without DeepSpeed: under FSDP, under DDP, or in one process.

All of them save a model's state_dict and an optimizer's. They differ in the files that hold the two: see `Form`.
"""
