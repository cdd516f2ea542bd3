"""AutoEP, which replaces a model's MoE blocks with layers that keep their experts in three stacks: w1, w2 and w3.

In a checkpoint a stack is one parameter of shape [experts, ...], as in the module at EP 1. In the files each EP rank
has a *share* of it. The reader and the writer take a share for a parameter of its own, which is what it is to ZeRO.
"""
