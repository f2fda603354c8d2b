"""A script that never heard of kernelgraft. It trains with its own loop, with Trainer, or not at all."""

import json
import os
import sys

import torch
import transformers

torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
tokens = torch.randint(64, (4, 8))
if sys.argv[1] == "loop":
    from accelerate import Accelerator

    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(2):
        accelerator.backward(model(tokens.to(accelerator.device), labels=tokens.to(accelerator.device)).loss)
        optimizer.step()
elif sys.argv[1] == "trainer":
    args = transformers.TrainingArguments(
        sys.argv[2], max_steps=2, save_strategy="no", report_to="none", disable_tqdm=True,
        use_cpu=not torch.accelerator.is_available(),
    )  # fmt: skip
    transformers.Trainer(model, args, train_dataset=[{"input_ids": t, "labels": t} for t in tokens]).train()
del model

# For the test alone.
counts = getattr(sys.modules.get("kernelgraft.kernels.runtime.launch"), "launch_counts", {})
sys.stdout.write(f"\nrank {os.environ.get('RANK', 0)} launched {json.dumps(sorted(counts))}\n")
