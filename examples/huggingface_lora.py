"""LoRA fine-tuning of distilgpt2 on Python's language reference, with the frozen base in bf16. In two terminals:

python examples/huggingface_lora.py --output runs/a --listen 127.0.0.1:7700
python examples/huggingface_lora.py --output runs/b --join 127.0.0.1:7700
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, get_linear_schedule_with_warmup

from averager_client import Averager, SwarmOptimizer
from averager_client.huggingface import SwarmTrainer

BASE = "distilbert/distilgpt2"


def load_model() -> torch.nn.Module:
    """Only the adapters travel. They are float32, and the base never leaves this machine."""
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.bfloat16)
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True))


def load_dataset(context: int) -> list[dict[str, torch.Tensor]]:
    tokens = AutoTokenizer.from_pretrained(BASE).encode("\n".join(topics.values()), verbose=False)
    return [{"input_ids": window, "labels": window} for window in torch.tensor(tokens).unfold(0, context, context)]


def train(averager: Averager, options: argparse.Namespace) -> None:
    model = load_model()
    inner = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    optimizer = SwarmOptimizer(
        model,
        inner,
        averager,
        batch_size=options.batch_size,
        target_batch_size=options.target_batch_size,
        scheduler=get_linear_schedule_with_warmup(inner, options.steps // 10, options.steps),
        max_grad_norm=1.0,
    )
    arguments = TrainingArguments(
        options.output,
        per_device_train_batch_size=options.batch_size,
        max_steps=options.steps,
        logging_steps=options.every,
        save_steps=options.every,
    )
    trainer = SwarmTrainer(model, arguments, optimizer=optimizer, train_dataset=load_dataset(options.context))
    trainer.train(resume_from_checkpoint=options.resume)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--listen", help="HOST:PORT for others to join")
    parser.add_argument("--join", default=(), help="HOST:PORT of any peer of the swarm")
    parser.add_argument("--output", required=True, help="this trainer's own directory")
    parser.add_argument("--resume", help="a checkpoint")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=10, help="log and save at these steps")
    parser.add_argument("--target-batch-size", type=int)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--context", type=int, default=64, help="tokens in a sample")
    options = parser.parse_args()
    with Averager("lora", listen=options.listen, join=options.join, compression="bf16") as averager:
        train(averager, options)


if __name__ == "__main__":
    main()
