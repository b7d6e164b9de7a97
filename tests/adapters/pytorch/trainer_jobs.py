"""Tiny models under the libraries that run a training loop. See cases.py.

A case that ends in `_resumed` goes on from the checkpoint of the case before it.
"""

import accelerate
import cases
import deepspeed
import lightning
import torch
import transformers
from cases import pause, ranks
from torch import nn
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

TEXTS = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 64
POINTS = [torch.ones(8)] * 64


def gpt():
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


class StepNumbers(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_begin(self, _args, state, _control, **_others):
        self.seen.append(state.global_step)


def _transformers(max_steps, checkpoint=None):
    """Plain SGD keeps no count of its steps, so only the trainer knows where it resumes."""
    arguments = TrainingArguments(
        "transformers",
        max_steps=max_steps,
        optim="sgd",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=4,
        eval_strategy="steps",
        eval_steps=3,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    numbers = StepNumbers()
    trainer = Trainer(gpt(), arguments, train_dataset=TEXTS, eval_dataset=TEXTS[:4], callbacks=[numbers])
    trainer.train(resume_from_checkpoint=checkpoint)
    return numbers.seen


def transformers_trainer():
    return _transformers(6)


def transformers_trainer_resumed():
    return _transformers(11, "transformers/checkpoint-4")


def generation():
    gpt().eval().generate(torch.arange(1, 3)[None], min_new_tokens=5, max_new_tokens=5, pad_token_id=0)


def _accelerate(numbers, checkpoint=None):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = gpt()
    parts = model, torch.optim.AdamW(model.parameters()), DataLoader(TEXTS, 2)
    model, optimizer, loader = accelerator.prepare(*parts)
    if checkpoint:
        accelerator.load_state(checkpoint)
    batches = iter(loader)
    for number in numbers:
        if number == 4 and not checkpoint:
            accelerator.save_state("accelerate")
        for _ in range(2):
            with accelerator.accumulate(model):
                accelerator.backward(model(**next(batches)).loss)
                optimizer.step()
                optimizer.zero_grad()
    return list(numbers)


def accelerator():
    return _accelerate(range(6))


def accelerator_resumed():
    return _accelerate(range(4, 11), "accelerate")


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)
        self.seen = []

    def training_step(self, batch):
        if self.global_step not in self.seen:
            self.seen.append(self.global_step)
        pause(20)
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def _lightning(max_steps, checkpoint=None):
    saver = lightning.pytorch.callbacks.ModelCheckpoint("lightning", "{step}", every_n_train_steps=4, save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=max_steps,
        accumulate_grad_batches=2,
        val_check_interval=6,
        num_sanity_val_steps=0,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    model = Regression()
    trainer.fit(model, DataLoader(POINTS, 2), DataLoader(POINTS[:4], 2), ckpt_path=checkpoint)
    return model.seen


def lightning_trainer():
    return _lightning(6)


def lightning_trainer_resumed():
    return _lightning(11, "lightning/step=4.ckpt")


def _deepspeed(stage, last_step, checkpoint=None):
    """With two groups of parameters, as for weight decay, ZeRO calls its inner optimizer twice in a step."""
    deepspeed.ops.__compatible_ops__.clear()  # or it compiles a C++ extension first
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model])
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if checkpoint:
        engine.load_checkpoint(checkpoint)
    seen = []
    while engine.global_steps <= last_step:
        if engine.global_steps == 4 and not checkpoint:
            engine.save_checkpoint(f"deepspeed-{stage}")
        seen.append(engine.global_steps)
        if torch.distributed.get_rank() == 1:
            pause(150)
        for _ in range(2):
            engine.backward(engine(torch.ones(2, 8)).square().mean())
            engine.step()
    return seen


@ranks(2)
def zero():
    return _deepspeed(2, 5)


@ranks(2)
def zero_resumed():
    return _deepspeed(2, 10, "deepspeed-2")


@ranks(2)
def zero_3():
    return _deepspeed(3, 5)


if __name__ == "__main__":
    cases.main(globals())
