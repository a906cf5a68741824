"""A few steps of TRL's DPO on SmolLM2-135M-Instruct, with LoRA in bf16, that teach it to prefer short answers."""

import argparse
import math
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

import opdock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def preferences() -> Dataset:
    def pair(a: int, b: int) -> dict[str, list[dict[str, str]]]:
        return {
            "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
            "chosen": [{"role": "assistant", "content": f"{a + b}"}],
            "rejected": [{"role": "assistant", "content": f"Adding {a} and {b} gives {a + b}."}],
        }

    return Dataset.from_list([pair(a, b) for a in range(2, 8) for b in range(2, 8)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--full", action="store_true", help="train every weight, beside a second model as reference")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            folder,
            model_init_kwargs={"dtype": torch.bfloat16},
            use_cpu=not torch.accelerator.is_available(),
            max_steps=options.steps,
            per_device_train_batch_size=2,
            learning_rate=1e-5 if options.full else 5e-4,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        adapters = None if options.full else LoraConfig(r=8)
        trainer = DPOTrainer(MODEL, args=config, train_dataset=preferences(), peft_config=adapters)
        print(opdock.integrations.trl.patch(trainer))
        trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    print(f"The loss went from {losses[0]:.6f} to {losses[-1]:.6f}. log 2 is {math.log(2):.6f}.")


if __name__ == "__main__":
    main()
