"""Trains on three replicas, and logs each step. With torchft, one is killed whenever the file `kill` appears.

Without it, this is the plain run that torchft's goodput is measured against.
"""

import itertools
import multiprocessing
import os
import sys
import time
from pathlib import Path
from typing import Any

import with_torchft


def plain_replica(index: int, steps: Any) -> None:
    import torch

    layers, adam = with_torchft.model()
    torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:29511", world_size=3, rank=index)
    while True:
        adam.zero_grad()
        layers(torch.randn(16, with_torchft.WIDTH)).square().mean().backward()
        for weights in layers.parameters():
            torch.distributed.all_reduce(weights.grad.div_(3))
        adam.step()
        if index == 0:
            steps.put((time.time(), 3))


def replica(index: int) -> None:
    os.setsid()  # As each of Reslice's hosts does.
    (plain_replica if is_plain else with_torchft.replica)(index, steps)


def started(index: int) -> multiprocessing.Process:
    process = multiprocessing.Process(target=replica, args=(index,))
    process.start()
    return process


if __name__ == "__main__":
    with_torchft.enter_namespace()
    log, is_plain, steps = Path(sys.argv[1]), sys.argv[2] == "plain", multiprocessing.Queue()
    if not is_plain:
        with_torchft.start_lighthouse()
    *_, victim = map(started, range(3))
    for number in itertools.count(1):
        finished, size = steps.get()
        with log.open("a") as file:
            print(finished, number, size, file=file)
        if (order := log.with_name("kill")).exists():
            order.unlink()
            victim.kill()
            victim = started(2)
