"""Wrote the files beside it with version 0.1.0, under Transformers 5.17, on a CPU.

    PYTHONPATH=<a checkout of 0.1.0> python tests/released/write_files.py

They stand for what users have on their disks. Do not write them again to make a test pass.
"""

import inspect
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

import kernelgraft
from kernelgraft import extend, kernels

HERE = Path(__file__).resolve().parent


def parameters_of(function):
    """Each as name, kind and default."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    found = {}
    for package in (kernelgraft, kernels, extend):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}:{name}"
            # Its other parameters are Transformers', and change with its version.
            found[path] = None if name == "TrainingArguments" else parameters_of(value)
            if hasattr(value, "forward"):
                found[f"{path}.forward"] = parameters_of(value.forward)
    return found


def modules():
    """Each module with its arguments. No option has its default, or losing it would not show."""
    x, other, streams = torch.randn(1, 3, 8), torch.randn(1, 3, 8), torch.randn(1, 3, 2, 8)
    heads, gates = torch.randn(3, 1, 3, 2, 8).unbind(), torch.rand(1, 3, 2)
    slots, _ = kernels.sort_by_expert(torch.tensor([[1, 0], [2, 1], [0, 2]]), 3)
    norm = {"eps": 0.1, "zero_centered": True}
    site = {"norm_eps": 0.1, "pre_eps": 0.05, "sinkhorn_eps": 0.02, "post_mult": 1.5, "iterations": 2}
    loss = {"ignore_index": 1, "reduction": "sum", "label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}
    return [
        (kernels.AddRMSNorm(8, **norm), (x, other)),
        (kernels.CausalConv1d(8, 3, silu=False), (x,)),
        (kernels.GatedDeltaRule(scale=0.2, normalize=False), (*heads, -gates, gates / 8)),
        (kernels.GatedRMSNorm(8, **norm), (x, other)),
        (kernels.GatherByExpert(), (x[0], slots)),
        (kernels.L2Norm(0.5), (x,)),
        (kernels.LayerNorm(8, **norm), (x,)),
        (kernels.LinearCrossEntropy(**loss, chunk_size=2), (x, other[0], torch.tensor([[0, 1, 2]]))),
        (kernels.MHCCoefficients(8, 2, **site), (streams,)),
        (kernels.MHCPostResidual(transposed=True), (streams, x, gates, torch.rand(1, 3, 2, 2))),
        (kernels.MHCPreAggregate(), (streams, gates)),
        (kernels.MHCSite(torch.nn.Linear(8, 8), 8, 2, transposed=True, **site), (streams,)),
        (kernels.RMSNorm(8, **norm), (x,)),
        (kernels.ReLUSquared(), (x,)),
        (kernels.RoPE(interleaved=True, start=2, heads_dim=2), (*heads[:2], *torch.randn(2, 1, 3, 4))),
        (kernels.SigmoidGate(), (x, other)),
        (kernels.SumFromExperts(), (torch.randn(6, 8), slots, gates[0])),
        (kernels.SwiGLU(0.5), (x, other)),
    ]


@torch.no_grad()
def write_modules():
    saved = {}
    for module, arguments in modules():
        for parameter in module.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
        saved[type(module).__name__] = module, arguments, module(*arguments)
    torch.save(saved, HERE / "modules.pt")


def write_training_arguments():
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        arguments = kernelgraft.TrainingArguments(
            "out", max_steps=1, use_cpu=True, report_to="none", save_strategy="no", disable_tqdm=True,
            use_kernelgraft=True, kernelgraft_config={"rope": False, "strict": True},
        )  # fmt: skip
        transformers.Trainer(transformers.LlamaForCausalLM(config), arguments).save_model()
        shutil.copy("out/training_args.bin", HERE)
        os.chdir(HERE)


if __name__ == "__main__":
    torch.manual_seed(0)
    lines = [f"  {json.dumps(path)}: {json.dumps(found)}" for path, found in signatures().items()]
    (HERE / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    write_modules()
    write_training_arguments()
