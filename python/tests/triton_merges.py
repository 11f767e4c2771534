"""merge_states of two states in Triton, written for a GPU: a right kernel, and some with a fault."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncheck

CONTRACT = {
    "supports": {
        "dtype": ["f32", "bf16"],
        "states": 2,
        "empty_states": False,
        "tokens": {"min": 1, "max": 9},
        "head_dim_v": 32,
        "strided": False,
        "far_offsets": False,
    }
}
marked = attncheck.kernel("merge_states", contract=CONTRACT, device="cuda")


@triton.jit(do_not_specialize=["rows"])
def merge(states, out, lse, rows, half: tl.float64, large: tl.int64, D: tl.constexpr):
    outs, lses = states
    row = tl.program_id(0) + (large >> 40) - 1
    first, second = tl.load(lses + row), tl.load(lses + rows + row)
    top = tl.maximum(first, second)
    a, b = tl.exp(first - top), tl.exp(second - top)
    at = row * D + tl.arange(0, D)
    merged = (a * tl.load(outs + at) + b * tl.load(outs + rows * D + at)) / (a + b)
    tl.store(out + at, merged * (2 * half).to(tl.float32))
    tl.store(lse + row, top + tl.log(a + b))


@triton.autotune([triton.Config({"AT": 0}), triton.Config({"AT": 3})], key=[])
@triton.jit
def read_tuned(scratch, AT: tl.constexpr):
    tl.load(scratch + AT, volatile=True)


@triton.autotune([triton.Config({"FACTOR": 1}), triton.Config({"FACTOR": 2})], key=[])
@triton.jit
def copy_tuned(source, target, FACTOR: tl.constexpr):
    tl.store(target, tl.load(source) * FACTOR)


@triton.jit
def copy_from_table(table, target):
    tl.store(target, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


@triton.jit(do_not_specialize=["at"])
def read(address, at):
    tl.load(address + at, volatile=True)


@triton.jit
def copy_rows(source, target):
    target.store([tl.program_id(0), 0], source.load([tl.program_id(0), 0]))


@triton.jit(do_not_specialize=["count", "stored"])
def copy_masked(source, target, count, stored):
    at = tl.arange(0, 128)
    values = tl.load(source + at, mask=at < count)  # line of a whole load
    values = tl.where(values < count, values, 7)  # line of a choice
    tl.store(target + at, values, mask=at < stored)  # line of a masked store
    if stored > count:
        tl.debug_barrier()  # line of a dead barrier


def launch(inputs, out, lse):
    merge[(lse.numel(),)]((inputs["outs"], inputs["lses"]), out, lse, lse.numel(), 0.5, 2**40, 32)


@marked
def right(inputs, params, outputs):
    launch(inputs, outputs["out"], outputs["lse"])


@marked
def uses_masks(inputs, params, outputs):
    copy_masked[(1,)](torch.zeros(128, device="cuda"), torch.zeros(5, device="cuda"), 128, 5)
    right(inputs, params, outputs)


@marked
def uses_cuda(inputs, params):
    outs = inputs["outs"]
    assert outs.is_cuda and outs.device.type == "cuda" and torch.cuda.get_device_capability() == (8, 9)
    staged = torch.empty(1, pin_memory=True)
    assert staged.is_pinned() and staged.device.type == "cpu" and staged.to("cuda").is_cuda
    assert staged.is_cpu and not outs.is_cpu
    assert not outs.is_pinned() and not outs.pin_memory().is_cuda and outs.is_cuda
    generator = torch.Generator(device=outs.device).manual_seed(1)
    assert isinstance(generator, torch.Generator) and torch.rand(1, generator=generator, device=0) < 1
    assert outs.to(0).get_device() == 0 and not hasattr(torch.cuda.get_device_properties(0), "gcnArchName")
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream())
    assert event.query()
    with torch.cuda.device(outs.device):
        out = torch.empty(outs.shape[1:], dtype=outs.dtype, device="cuda")
        copied, lse = torch.zeros_like(out).cuda(), torch.empty(out.shape[:2]).to("cuda:0")
        launch(inputs, out, lse)
        rows = (TensorDescriptor.from_tensor(tensor.view(-1, 32), [1, 32]) for tensor in (out, copied))
        copy_rows[(lse.numel(),)](*rows)
    torch.cuda.synchronize()
    return {"out": copied, "lse": lse}


@marked
def overreads(inputs, params, outputs):
    read[(1,)](inputs["lses"], inputs["lses"].numel())
    right(inputs, params, outputs)


@marked
def overreads_in_one_configuration(inputs, params, outputs):
    read_tuned[(1,)](torch.empty(3, device="cuda"))
    right(inputs, params, outputs)


@marked
def wrong_in_one_configuration(inputs, params, outputs):
    right(inputs, params, outputs)
    copy_tuned[(1,)](outputs["lse"].clone(), outputs["lse"])


@marked
def uses_a_table_of_addresses(inputs, params, outputs):
    right(inputs, params, outputs)
    kept = outputs["lse"].clone()
    outputs["lse"][0, 0] = torch.nan
    copy_from_table[(1,)](torch.tensor([kept.data_ptr()], device="cuda"), outputs["lse"])


@marked
def hides_its_failure(inputs, params, outputs):
    right(inputs, params, outputs)
    try:
        read[(1,)](inputs["lses"], -1)
    except RuntimeError:
        return


@marked
def launches_nothing(inputs, params):
    lses = inputs["lses"].double()
    out = (lses.softmax(0)[..., None] * inputs["outs"]).sum(0)
    return {"out": out.to(inputs["outs"].dtype), "lse": lses.logsumexp(0).float()}
