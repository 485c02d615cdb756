"""Fine-tune distilgpt2 on Shakespeare: `accelerate launch --config demo.yaml finetune_transformers.py`.

A stock transformers Trainer, which imports nothing of lightning-demo. The first run downloads the model.
"""

import argparse

import torch
from shakespeare import TEXT
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

CONTEXT = 64
VALIDATION_WINDOWS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="A name on the Hub, or a folder.")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--output", default="output")
    parser.add_argument("--resume", help="A checkpoint folder under --output.")
    args = parser.parse_args()

    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(TEXT.read_text(), verbose=False)["input_ids"])
    windows = [{"input_ids": window, "labels": window} for window in tokens.unfold(0, CONTEXT, CONTEXT)]
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(args.model),
        args=TrainingArguments(
            args.output,
            max_steps=args.steps,
            learning_rate=args.lr,
            per_device_train_batch_size=4,
            logging_steps=10,
            save_steps=max(args.steps // 2, 1),
            report_to="none",
        ),
        train_dataset=windows[:-VALIDATION_WINDOWS],
        eval_dataset=windows[-VALIDATION_WINDOWS:],
    )
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.accelerator.print(f"validation loss: {trainer.evaluate()['eval_loss']:.4f}")


if __name__ == "__main__":
    main()
