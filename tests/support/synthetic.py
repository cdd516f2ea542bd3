"""A ZeRO-2 checkpoint of any tensors and any number of ranks, written with torch.save."""

import torch
import torch.nn.functional as F

STATES = ("fp32", "exp_avg", "exp_avg_sq")


def stage_2(save, groups, dp, names=None):
    """`groups` lists the shapes in each optimizer group. Gives {(name, state): tensor}."""
    torch.manual_seed(0)
    names = iter(names or (f"p{number}" for number in range(1000)))
    shapes = [{next(names): torch.Size(shape) for shape in group} for group in groups]
    truth = {(name, state): torch.rand(shape) for group in shapes for name, shape in group.items() for state in STATES}
    (folder := save / "global_step3").mkdir(parents=True)
    (save / "latest").write_text(folder.name)
    model = {
        "module": {name: tensor.bfloat16() for (name, state), tensor in truth.items() if state == "fp32"},
        **{"buffer_names": [], "optimizer": None, "param_shapes": shapes, "shared_params": {}},
        **{"global_steps": 3, "dp_world_size": dp, "mp_world_size": 1, "ds_version": "0.14.4"},
    }
    torch.save(model, folder / "mp_rank_00_model_states.pt")

    def part(group, state, rank):
        flat = torch.cat([truth[name, state].flatten() for name in group])
        return F.pad(flat, (0, -len(flat) % (2 * dp))).chunk(dp)[rank].clone()

    for rank in range(dp):
        states = {i: {"step": 3, **{s: part(group, s, rank) for s in STATES[1:]}} for i, group in enumerate(shapes)}
        settings = [{"lr": 0.1, "betas": (0.9, 0.95), "params": [i]} for i in states]
        saved = {
            "base_optimizer_state": {"state": states, "param_groups": settings},
            "single_partition_of_fp32_groups": [part(group, "fp32", rank) for group in shapes],
            **{"zero_stage": 2, "partition_count": [dp] * len(shapes), "ds_version": "0.14.4"},
        }
        torch.save({"optimizer_state_dict": saved}, folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return truth


def saved_at_stage_0(save, module, tag="global_step1"):
    """What DeepSpeed saves of a module that has no optimizer."""
    (save / tag).mkdir(parents=True)
    (save / "latest").write_text(tag)
    state = {"module": module, "buffer_names": [], "global_steps": 1, "ds_version": "0.20.3"}
    torch.save(state | {"dp_world_size": 1, "mp_world_size": 1}, save / tag / "mp_rank_00_model_states.pt")
    return save
