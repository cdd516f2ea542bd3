"""Fits a checkpoint to the topology, ZeRO stage and release of the job that will load it.

Start at `retarget.retarget`, which calls the other modules in turn. `source` is the checkpoint as it was read, and
`target` the one that will be written. A step that needs only one of them takes the `checkpoint` on its way there.
"""
