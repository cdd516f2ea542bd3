"""torch's distributed checkpoint: named tensors in chunks, and named blobs. FSDP and Megatron-Core both save in it.

A folder has an index, `.metadata`, and data files. Each chunk and each blob is an *item*: a whole torch.save zip at
some offset of a data file.
"""
