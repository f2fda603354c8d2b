"""Capture a model on one batch, replay it on another, and compare with the unpatched model run eagerly."""

import sys
import traceback

import conftest  # noqa: F401 (the tests' environment)
import torch
from support.models import LEADS
from support.processes import CAPTURE_FAILED
from support.runs import LOSS_KERNELS, Version, assert_same_runs, gradients_of
from support.steps import a_batch


def forward_pass(model, batch):
    with torch.no_grad():
        return {"logits": model.eval()(batch["input_ids"], use_cache=False).logits}


def training_step(model, batch):
    model.train().zero_grad(set_to_none=True)
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients_of(model)}


def replayed(work, model, batch):
    other = {name: values.flip(1) for name, values in batch.items()}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work(model, other)
    torch.cuda.synchronize()
    try:
        with torch.cuda.graph(graph, stream=stream):
            results = work(model, other)
    except RuntimeError:
        traceback.print_exc()
        sys.exit(CAPTURE_FAILED)
    for name, values in batch.items():
        other[name].copy_(values)
    graph.replay()
    torch.cuda.synchronize()
    return {name: values.clone() for name, values in results.items()}


def main(model_type, state):
    row = next(row for row in LEADS if row.model_type == model_type)
    batch = {name: a_batch()[name][:, :12].contiguous() for name in ("input_ids", "labels")}
    for work in (forward_pass, training_step):

        def run(version, work=work):
            # Only in bfloat16 does PyTorch's grouped matmul not wait for the device.
            model = version.build(row, dtype=torch.bfloat16)
            if not version.patched:
                return work(model, batch)
            return replayed(work, version.patch(model) if state == "patched" else model, batch)

        if state == "patched":
            trains = work is training_step
            assert_same_runs(row, run, torch.bfloat16, () if trains else LOSS_KERNELS, backward=trains)
        else:
            run(Version(patched=True, precision=torch.bfloat16))
        print(f"{work.__name__} was captured and replayed")


if __name__ == "__main__":
    main(*sys.argv[1:])
