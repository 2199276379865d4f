"""A job for the Trainer of transformers, which evaluates, saves, and resumes from a checkpoint."""

import tempfile

import small_llama
from transformers import Trainer, TrainingArguments


def trained(folder, checkpoint=None):
    arguments = TrainingArguments(
        folder,
        max_steps=12,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        bf16=True,
        learning_rate=1e-3,
        dataloader_num_workers=2,
        dataloader_pin_memory=True,
        accelerator_config={"non_blocking": True},
        eval_strategy="steps",
        eval_steps=4,
        logging_steps=1,
        save_steps=8,
        torch_empty_cache_steps=5,
        skip_memory_metrics=False,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
    )
    train, held_out = small_llama.texts(256), small_llama.texts(32, seed=1)
    trainer = Trainer(small_llama.model(), arguments, small_llama.batch, train, held_out)
    trainer.train(checkpoint)
    logs = trainer.state.log_history
    losses = [entry[key] for entry in logs for key in ("loss", "eval_loss") if key in entry]
    return losses, small_llama.digest(trainer.model.parameters())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        losses, weights = trained(folder)
        resumed = trained(folder, f"{folder}/checkpoint-8")
    assert losses[-1] < losses[0]
    small_llama.report(losses=losses, weights=weights, resumed=resumed)
