"""DeepSpeed's universal checkpoint: one folder of whole tensors, which DeepSpeed cuts for a job as it loads them.

    zero/NAME/fp32.pt, exp_avg.pt, ...   each state of each parameter, with hints on how to cut it
    zero/optimizer_state.pt              the optimizer's groups and loss scale
    mp_rank_NN_model_states.pt           the run state
    megatron_ext.json, wrapper/          ours: what the format has no place for

"The converter" is DeepSpeed's ds_to_universal.py, and "the loader" is its code that loads such a folder.
"""
