"""Whole fine-tuning jobs, by name: Trainer with bf16 weights, fused AdamW and clipping, on random tokens.

Each contender's process imports this package before its own Transformers, so only `passes.py` imports that at
the top.
"""

import math
from dataclasses import replace

from kernelgraft.commands.bench.timing.batches import Batch

from ..case import OURS
from ..models import (
    DEEPSEEK_V4,
    GEMMA3_1B,
    GEMMA3_MULTIMODAL,
    GEMMA4,
    GLM5_NEXT,
    GPT_OSS_20B,
    LLAMA_1B,
    LLAMA_8B,
    NEMOTRON,
    NEMOTRON_3_NANO,
    NEMOTRON_H,
    PHI3_MINI,
    QWEN3_30B_A3B,
    QWEN3_MOE,
    QWEN3_NEXT,
    QWEN3_SMALL,
    QWEN3_VL_2B,
)
from .contenders import IN_BF16, TORCHAO, UNSLOTH, everyone_but
from .engines import DDP, DEVICE_MAP, FSDP2, ZERO2, ZERO3
from .images import Image
from .job import Job, Model
from .objectives import CLASSIFICATION, EMBEDDING, OWN_LOSS, SMOOTHING

SMALL = Model("llama-1b", "llama", LLAMA_1B)
LARGE = Model("llama-8b", "llama", LLAMA_8B)
# Unsloth would scale RoPE for rows beyond the default of 2,048 positions.
SMALL_LONG = Model("llama-1b, 8k positions", "llama", LLAMA_1B | {"max_position_embeddings": 8192})
LARGE_LONG = Model("llama-8b, 128k positions", "llama", LLAMA_8B | {"max_position_embeddings": 131072})
LARGE_CUT = Model("llama-8b, cut", "llama", LLAMA_8B | {"num_hidden_layers": 8})
NEXT = Model("qwen3-next", "qwen3_next", QWEN3_NEXT, shallow={})
MOE = Model("qwen3-moe", "qwen3_moe", QWEN3_MOE)
HYBRID = Model("nemotron-h", "nemotron_h", NEMOTRON_H, shallow={"hybrid_override_pattern": "M*E"})
WHOLE_MOE = Model("qwen3-30b-a3b", "qwen3_moe", QWEN3_30B_A3B)
WHOLE_HYBRID = replace(HYBRID, name="nemotron-3-nano", config=NEMOTRON_3_NANO)
WHOLE_GPT_OSS = Model("gpt-oss-20b", "gpt_oss", GPT_OSS_20B)
GLM = Model("glm5-next", "glm5_next", GLM5_NEXT, shallow={})
SMALL_EAGER = Model("llama-1b, eager attention", "llama", LLAMA_1B | {"attn_implementation": "eager"})
BOTH_ATTENTIONS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = Model("gemma3-1b", "gemma3_text", GEMMA3_1B, BOTH_ATTENTIONS)
GEMMA_WITH_TOWER = Model(
    "gemma3-1b, multimodal", "gemma3", GEMMA3_MULTIMODAL,
    shallow={"text_config": BOTH_ATTENTIONS, "vision_config": {"num_hidden_layers": 1}},
)  # fmt: skip
GEMMA4_CUT = Model("gemma4, cut", "gemma4_text", GEMMA4, BOTH_ATTENTIONS)
QWEN3_VL = Model(
    "qwen3-vl-2b", "qwen3_vl", QWEN3_VL_2B,
    shallow={
        "text_config": {"num_hidden_layers": 2},
        "vision_config": {"depth": 2, "deepstack_visual_indexes": [0]},
    },
)  # fmt: skip
PHI = Model("phi3-mini", "phi3", PHI3_MINI)
GPT_OSS = Model("gpt-oss-20b, cut", "gpt_oss", GPT_OSS_20B | {"num_hidden_layers": 4})
NEMOTRON_CUT = Model("nemotron, cut", "nemotron", NEMOTRON)
DEEPSEEK = Model("deepseek-v4", "deepseek_v4", DEEPSEEK_V4, shallow={})
# A classifier finds each row's last token by the pad token.
SMALL_CLASSIFIER = Model("llama-1b", "llama", LLAMA_1B | {"pad_token_id": 0})
EMBEDDER = Model("qwen3-0.6b", "qwen3", QWEN3_SMALL)
# Transformers' defaults are the base model's sizes.
MODERNBERT = Model("modernbert-base", "modernbert", {})

CHAT = Batch(8, 2048, sigma=0.8, median=math.exp(5.7), shortest=16, prompt=0.4)
MANY_CHATS = replace(CHAT, rows=16)
DENSE = Batch(4, 2048)
# Twice and half the lengths of the chats' rows.
LONG_PROMPTS = Batch(4, 4096, sigma=CHAT.sigma, median=2 * CHAT.median, shortest=32)
SHORT_REPLIES = Batch(8, 1024, sigma=CHAT.sigma, median=CHAT.median / 2, shortest=8)
QUESTIONS = Batch(2, 768, sigma=0.2, median=560, shortest=384)

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LORA = {"r": 16, "lora_alpha": 16, "target_modules": [*ATTENTION, "gate_proj", "up_proj", "down_proj"]}
PHI_LORA = LORA | {"target_modules": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]}
ATTENTION_LORA = LORA | {"target_modules": ATTENTION}
# SigLIP's projections have the same names as the text model's.
TEXT_LORA = LORA | {"exclude_modules": ".*vision_tower.*"}
EXPERT_LORA = LORA | {
    "target_modules": ATTENTION,
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}

FP8 = {"fp8": True}
AUTO_BUDGET = {"activation_budget": "auto"}

CHAT_1B = Job("chat-1b", SMALL, CHAT, LORA, checkpointing=True)
CHAT_8B = replace(CHAT_1B, name="chat-8b", model=LARGE)
# Unsloth is timed where it is at home, on Llama with adapters. Linear attention takes minutes to compile.
STOCK = everyone_but("Unsloth")
BESIDE_TRANSFORMERS = everyone_but("Unsloth", "compile", "Liger")
BESIDE_LIGER = OURS, "eager", "Liger"
BESIDE_EAGER = OURS, "eager"
# Here "eager" is TRL alone.
BESIDE_TRL = OURS, "eager", UNSLOTH
BESIDE_UNSHARED = OURS, "share_prefixes=False"

LONG_8B = replace(
    CHAT_8B, name="long-8b",
    model=LARGE_LONG, batch=Batch(1, 32768), nf4=True, steps=2, profiled=1, contenders=(OURS,),
)  # fmt: skip
QLORA_MOE = replace(
    CHAT_1B, name="qlora-30b-a3b",
    model=WHOLE_MOE, lora=ATTENTION_LORA, nf4=True, nf4_experts=True, cap=20, contenders=(OURS,),
)  # fmt: skip

GRPO_1B = replace(
    CHAT_1B, name="grpo-1b",
    batch=Batch(16, 128), prompts=QUESTIONS, trl="GRPO", steps=4, profiled=1, contenders=BESIDE_TRL,
)  # fmt: skip
GRPO_8B = replace(GRPO_1B, name="grpo-8b", model=LARGE, contenders=BESIDE_EAGER)

JOBS: dict[str, Job] = {
    f"job {job.name}": job
    for job in (
        CHAT_1B,
        replace(CHAT_1B, name="chat-1b-dropout", lora=LORA | {"lora_dropout": 0.05}),
        replace(CHAT_1B, name="chat-1b-mild", batch=replace(CHAT, sigma=0.3)),
        CHAT_8B,
        replace(CHAT_8B, name="chat-8b-budget", switches={"activation_budget": 24}, contenders=(OURS,)),
        replace(CHAT_1B, name="qlora-1b", nf4=True),
        replace(CHAT_8B, name="qlora-8b", nf4=True),
        replace(CHAT_8B, name="qlora-8b-capped", nf4=True, cap=11, contenders=(OURS,)),
        replace(CHAT_8B, name="qlora-8b-tight", nf4=True, cap=7.5, contenders=(OURS,)),
        replace(CHAT_8B, name="chat-8b-auto", switches=AUTO_BUDGET, contenders=(OURS, "fp8=True", UNSLOTH)),
        replace(LONG_8B, switches={"offload": True}, contenders=(OURS, "offload=False", UNSLOTH)),
        # Its two passes come to 500 steps.
        replace(
            LONG_8B, name="random-lengths",
            batch=Batch(1, 16384, sigma=1.2, median=2048, shortest=16), steps=250, cap=12,
        ),
        QLORA_MOE,
        replace(QLORA_MOE, name="qlora-gpt-oss", model=WHOLE_GPT_OSS, cap=14),
        replace(QLORA_MOE, name="qlora-nemotron-nano", model=WHOLE_HYBRID, cap=22),
        replace(
            CHAT_8B, name="notebook-8b",
            batch=replace(CHAT, rows=2), accumulation=4, steps=60, nf4=True, contenders=(OURS, UNSLOTH),
        ),
        replace(CHAT_8B, name="chat-8b-fp8", switches=FP8, contenders=(OURS, IN_BF16)),
        Job("chat-full", SMALL, CHAT, contenders=STOCK),
        Job("fsdp2-1b", SMALL, CHAT, engine=FSDP2, contenders=(OURS, "cuda_graphs=False", "eager")),
        replace(CHAT_8B, name="fsdp2-8b", engine=FSDP2, contenders=(OURS, "Liger")),
        replace(CHAT_8B, name="zero3-8b", engine=ZERO3, contenders=(OURS, "Liger")),
        replace(CHAT_1B, name="ddp-1b", engine=DDP, contenders=(OURS,)),
        replace(CHAT_1B, name="zero2-1b", engine=ZERO2, contenders=(OURS,)),
        replace(CHAT_8B, name="device-map-8b", engine=DEVICE_MAP, contenders=(OURS,)),
        Job("chat-next", NEXT, CHAT, contenders=everyone_but("Unsloth", "compile")),
        Job("small-1b", SMALL, Batch(1, 512), contenders=STOCK),
        Job("dense-1b", SMALL, DENSE, contenders=STOCK),
        Job("dense-8b", LARGE_CUT, DENSE, contenders=STOCK),
        Job("dense-1b-fp8", SMALL, DENSE, switches=FP8, contenders=(OURS, IN_BF16, TORCHAO)),
        Job("dense-8b-fp8", LARGE_CUT, DENSE, switches=FP8, contenders=(OURS, IN_BF16, TORCHAO)),
        Job("lora-1b", SMALL, DENSE, LORA),
        Job("moe", MOE, DENSE, contenders=STOCK),
        Job("moe-lora", MOE, DENSE, EXPERT_LORA, contenders=STOCK),
        Job("nemotron-h", HYBRID, Batch(1, 2048), contenders=BESIDE_TRANSFORMERS),
        Job("nemotron-h-dense", HYBRID, DENSE, contenders=BESIDE_TRANSFORMERS),
        # Unpatched, each KDA layer saves three float32 tensors of 2 MiB a token.
        Job("glm5-next", GLM, Batch(1, 1024), contenders=BESIDE_EAGER),
        Job("nemotron", NEMOTRON_CUT, DENSE, contenders=STOCK),
        Job("dense-next", NEXT, DENSE, contenders=BESIDE_LIGER),
        Job("deepseek-v4", DEEPSEEK, Batch(4, 1024), contenders=BESIDE_LIGER),
        Job("chat-deepseek", DEEPSEEK, replace(CHAT, rows=4), contenders=BESIDE_EAGER),
        replace(CHAT_1B, name="eager-attention", model=SMALL_EAGER, contenders=BESIDE_EAGER),
        replace(CHAT_1B, name="chat-gemma3", model=GEMMA, contenders=BESIDE_LIGER),
        replace(
            CHAT_1B, name="gemma3-multimodal", model=GEMMA_WITH_TOWER, lora=TEXT_LORA, contenders=BESIDE_LIGER
        ),
        replace(CHAT_1B, name="gemma4", model=GEMMA4_CUT, contenders=(OURS, "unpad=False")),
        replace(CHAT_1B, name="qwen3-vl", model=QWEN3_VL, image=Image(14), contenders=BESIDE_LIGER),
        replace(CHAT_1B, name="chat-phi3", model=PHI, lora=PHI_LORA, contenders=BESIDE_LIGER),
        replace(CHAT_1B, name="chat-gpt-oss", model=GPT_OSS, lora=ATTENTION_LORA, contenders=BESIDE_LIGER),
        Job("dense-gemma3", GEMMA, DENSE, contenders=BESIDE_LIGER),
        Job("dense-phi3", PHI, DENSE, contenders=BESIDE_LIGER),
        # Unpatched, its attention keeps every score for the backward pass, so it gets half the rows.
        Job("dense-gpt-oss", GPT_OSS, replace(DENSE, rows=2), contenders=BESIDE_LIGER),
        replace(CHAT_1B, name="trl-sft-1b", trl="SFT", contenders=BESIDE_TRL),
        replace(CHAT_1B, name="trl-dpo-1b", trl="DPO", contenders=BESIDE_TRL),
        replace(
            CHAT_1B, name="dpo-long-prompt",
            model=SMALL_LONG, batch=SHORT_REPLIES, prompts=LONG_PROMPTS, trl="DPO",
            contenders=(OURS, UNSLOTH),
        ),
        GRPO_1B,
        GRPO_8B,
        replace(GRPO_8B, name="grpo-qlora-8b", nf4=True),
        # Unpatched, Mamba-2 makes a float32 tensor of 4 MiB a token, so a step has 8 rows, in halves.
        replace(
            GRPO_8B, name="grpo-nemotron-h",
            model=HYBRID, lora={}, batch=Batch(4, 128), prompts=replace(QUESTIONS, rows=1), accumulation=2,
        ),
        replace(GRPO_8B, name="grpo-qwen3-next", model=NEXT, lora={}),
        replace(CHAT_1B, name="system-prompt", prompts=Batch(1, 768), contenders=BESIDE_UNSHARED),
        # Twice the steps, since its contenders differ so little. chat-1b-eval has the same batches.
        replace(CHAT_1B, name="nothing-shared", steps=24, contenders=BESIDE_UNSHARED),
        replace(
            CHAT_1B, name="chat-1b-eval",
            evaluates=True, checkpointing=False, steps=24, contenders=(OURS, "cuda_graphs=False"),
        ),
        replace(CHAT_1B, name="own-loss", objective=OWN_LOSS, contenders=BESIDE_EAGER),
        replace(CHAT_1B, name="smoothing", objective=SMOOTHING, contenders=BESIDE_EAGER),
        replace(
            CHAT_1B, name="classifier",
            model=SMALL_CLASSIFIER, objective=CLASSIFICATION, contenders=BESIDE_EAGER,
        ),
        Job(
            "embedding", EMBEDDER, MANY_CHATS,
            checkpointing=True, objective=EMBEDDING, contenders=BESIDE_EAGER,
        ),
        Job(
            "modernbert", MODERNBERT, MANY_CHATS,
            objective=CLASSIFICATION, contenders=(OURS, "cuda_graphs=False", "eager"),
        ),
    )
}  # fmt: skip
