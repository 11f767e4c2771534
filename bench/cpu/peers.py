"""peers.py THREADS wall|cpu: runs and times routes.py for attncheck-bench, which is at descriptor 3.

A message is a case file, preceded by its length. It is a case to keep, or the name of a route to run on it.
"""

import json
import os
import socket
import sys
import time
from typing import BinaryIO, cast

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, as our own tensors have

import safetensors.torch
import torch
from routes import ROUTES, Case, Tensors


def receive(channel: BinaryIO) -> tuple[dict[str, str], Tensors] | None:
    if not (length := channel.read(8)):
        return None
    file = channel.read(int.from_bytes(length, "little"))
    # safetensors reads metadata only from a path. The copies are in torch's own memory.
    metadata = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])["__metadata__"]
    return metadata, {name: tensor.clone() for name, tensor in safetensors.torch.load(file).items()}


def send(channel: BinaryIO, metadata: dict[str, str], tensors: Tensors) -> None:
    file = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}, metadata)
    channel.write(len(file).to_bytes(8, "little"))
    channel.write(file)
    channel.flush()


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    clock = time.process_time if sys.argv[2] == "cpu" else time.perf_counter
    channel = cast(BinaryIO, socket.socket(fileno=3).makefile("rwb"))
    send(channel, {"op": f"torch {torch.__version__}"}, {})
    with torch.inference_mode():
        while message := receive(channel):
            metadata, tensors = message
            if "route" not in metadata:
                op, case = metadata["op"], Case(tensors, json.loads(metadata["params"]))
                continue
            start = clock()
            outputs = ROUTES[op][metadata["route"]](case)
            send(channel, {"op": op, "seconds": repr(clock() - start)}, outputs)


if __name__ == "__main__":
    main()
