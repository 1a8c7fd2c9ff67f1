"""Hugging Face's Trainer, which knows nothing of commsvc. Every step takes the same 8 samples,
however many processes there are."""

import os
import tempfile

import torch
import transformers

torch.manual_seed(0)
config = transformers.GPT2Config(
    n_layer=1, n_embd=32, n_head=2, vocab_size=64, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
)
model = transformers.GPT2LMHeadModel(config)
samples = [{"input_ids": words, "labels": words} for words in torch.randint(64, (8, 16))]
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", "1")),
        max_steps=5,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.train()
print(f"rank {arguments.process_index} has trained on {model.device}")
if trainer.is_world_process_zero():
    print("losses:", *(entry["loss"] for entry in trainer.state.log_history if "loss" in entry))
