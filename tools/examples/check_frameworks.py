"""Trains with Hugging Face's Trainer and with Lightning, stops, resumes, and compares with torch's AdamW.

Needs: pip install accelerate lightning transformers
"""

import tempfile
from pathlib import Path

import lightning
import torch
import transformers
from torch import nn

import scriptoptim as so

STEPS, STOP = 8, 4


def hugging_face(optimizer, folder, checkpoint):
    """The final weights, and the checkpoint of step STOP."""
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    # In float32, Adam blows the rounding noise in the gradient of the attention's key bias up to whole steps.
    model = transformers.GPT2LMHeadModel(config).double()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (32, 16))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=STOP,
        warmup_steps=2,
        weight_decay=0.1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizer_cls_and_kwargs=(optimizer, {"lr": 1e-2})
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return model.state_dict(), f"{folder}/checkpoint-{STOP}"


class Regression(lightning.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer = optimizer
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class ScheduledRegression(Regression):
    """The same recipe, with the schedule inside our optimizer."""

    def configure_optimizers(self):
        if self.optimizer is not so.AdamW:
            return super().configure_optimizers()
        return so.AdamW(self.parameters(), schedule=so.schedules.OneCycleLR(0.05, total_steps=STEPS))


def pytorch_lightning(optimizer, folder, checkpoint, module=Regression, precision=None):
    torch.manual_seed(0)
    model = module(optimizer)
    data = torch.utils.data.TensorDataset(torch.randn(4 * STOP, 4), torch.randn(4 * STOP, 1))
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=precision,
        max_epochs=STEPS // STOP,
        gradient_clip_val=0.5,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=4), ckpt_path=checkpoint)
    return model.state_dict(), f"{folder}/step={STOP}.ckpt"


def check(name, train):
    with tempfile.TemporaryDirectory() as root:
        expected, theirs = train(torch.optim.AdamW, Path(root, "torch"), None)
        unbroken, ours = train(so.AdamW, Path(root, "ours"), None)
        runs = {"unbroken": unbroken, "resumed": train(so.AdamW, Path(root, "resumed"), ours)[0]}
        if "schedule" not in name:
            runs["resumed from torch's checkpoint"] = train(so.AdamW, Path(root, "taken"), theirs)[0]
            runs["resumed by torch's AdamW"] = train(torch.optim.AdamW, Path(root, "given"), ours)[0]
    for run, weights in runs.items():
        torch.testing.assert_close(weights, expected)
        print(f"{name}, {run}: equals torch.optim.AdamW")


if __name__ == "__main__":
    check("Trainer", hugging_face)
    check("Lightning", pytorch_lightning)
    check("Lightning in bf16", lambda *args: pytorch_lightning(*args, precision="bf16-mixed"))
    check("Lightning with so.schedules", lambda *args: pytorch_lightning(*args, ScheduledRegression))
