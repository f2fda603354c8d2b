"""A script that never heard of kernelgraft: one step of QLoRA under DDP, with adapters on the experts."""

import sys

import peft
import torch
import torch.distributed as dist
import transformers

dist.init_process_group("gloo")
folder, rank, device = sys.argv[1], dist.get_rank(), "cuda:0" if torch.cuda.is_available() else "cpu"
nf4 = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
)
base = transformers.AutoModelForCausalLM.from_pretrained(
    folder, quantization_config=nf4, device_map={"": device}
)
experts = base.model.layers[0].mlp.experts
torch.manual_seed(rank)
lora = peft.LoraConfig(
    target_modules=["q_proj"], target_parameters=["experts.down_proj"], init_lora_weights=False
)
model = torch.nn.parallel.DistributedDataParallel(peft.get_peft_model(base, lora).train())
trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
tokens = torch.randint(64, (2, 8), device=device)
model(tokens, labels=tokens).loss.backward()
torch.optim.SGD(trained.values(), lr=0.1).step()
results = {name: parameter.grad for name, parameter in trained.items()}
torch.save(results | {"experts": experts.down_proj.detach()}, f"{folder}/rank{rank}.pt")
dist.destroy_process_group()
