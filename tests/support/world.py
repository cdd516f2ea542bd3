"""Runs a function as a DeepSpeed job on the first ranks of one mpirun.

Importing DeepSpeed takes each rank many seconds. So the processes stay, and every job gets a new process group
of the size that it asks for.
"""

import gc
import os
import shutil
import socket
import sys
import tempfile
import time
import traceback
import types
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import fused_adam
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.utils import groups
from mpi4py import MPI

COMM = MPI.COMM_WORLD

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
get_accelerator().is_fp16_supported = lambda: True
deepspeed.utils.logger.setLevel("ERROR")
gc.freeze()  # DeepSpeed collects often, and would walk through all that was imported
_LINEAR = torch.nn.functional.linear
_NO_GROUPS = {key: value for key, value in vars(groups).items() if value is None or value == {}}


def adam_kernel(_chunk, _noop, tensors, lr, beta1, beta2, eps, step, _decoupled, _corrected, decay):
    for grad, value, mean, square in zip(*tensors):
        mean.mul_(beta1).add_(grad, alpha=1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        value.sub_(lr * (mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps) + decay * value))


# DeepSpeed's FusedAdam as it is, but for its compiled kernel.
fused_adam.FusedAdamBuilder.load = lambda self: types.SimpleNamespace(multi_tensor_adam=adam_kernel)
FusedAdam = fused_adam.FusedAdam


class ApexAdam(FusedAdam):
    """Like apex's FusedAdam, it counts steps in the group and keeps only the moments for a parameter."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for value in (p for p in group["params"] if p.grad is not None):
                moments = [self.state[value].setdefault(k, torch.zeros_like(value)) for k in ("exp_avg", "exp_avg_sq")]
                settings = (group["lr"], *group["betas"], group["eps"], group["step"], 1, 1, group["weight_decay"])
                adam_kernel(0, None, [[t.data] for t in (value.grad, value, *moments)], *settings)


def _from_all(value):
    waiting = COMM.Ibarrier()
    while not waiting.Test():  # a blocking call would spin
        time.sleep(0.02)
    return COMM.allgather(value)


def _sockets():
    return {int(path.name) for path in Path("/proc/self/fd").iterdir() if path.is_socket()}


def _hang_up(descriptors):
    """The other ranks then fail at once, instead of waiting for this one."""
    for descriptor in descriptors:
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.getpeername()
            connection.shutdown(socket.SHUT_RDWR)


def _results(size, function):
    result = failure = None
    older = _sockets()
    try:
        result = function() if COMM.rank < size else None
    except BaseException:
        failure = f"rank {COMM.rank}: {traceback.format_exc()}"
        _hang_up(_sockets() - older)
    results, failures = zip(*_from_all((result, failure)))
    if dist.is_initialized():
        dist.destroy_process_group()
        gc.collect()
    first = sorted(filter(None, failures), key=lambda text: "gloo" in text.splitlines()[-1])
    assert not first, first[0]
    return list(results[:size])


def once(function, *args, **options):
    """Runs on rank 0. Every rank gets the result."""
    return _results(1, lambda: function(*args, **options))[0]


def job(size, function, *args, **options):
    """Each rank's result, on all ranks. A failure on one fails all."""
    assert size <= COMM.size
    folder = once(tempfile.mkdtemp)

    def start():
        os.environ.update(RANK=str(COMM.rank), LOCAL_RANK=str(COMM.rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE"), str(size)))
        vars(groups).update({key: None if value is None else {} for key, value in _NO_GROUPS.items()})
        deepspeed.comm.comm.cdb = None
        torch.nn.functional.linear = _LINEAR  # stage 3 replaces it for good
        deepspeed.zero.Init.param_id = 0  # stage 3 compares these counters between the ranks
        DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__ = ([0],)
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)
            state.GradientState._reset_state()
        if integration := sys.modules.get("transformers.integrations.deepspeed"):
            integration.unset_hf_deepspeed_config()
        dist.distributed_c10d.default_pg_timeout = timedelta(seconds=120)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=COMM.rank, world_size=size)
        deepspeed.init_distributed("gloo")
        os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")  # or Lightning would ask MPI for the ranks
        return function(*args, **options)

    try:
        return _results(size, start)
    finally:
        once(shutil.rmtree, folder)


def shared_folder():
    return Path(once(tempfile.mkdtemp))
