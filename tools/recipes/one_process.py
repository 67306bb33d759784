"""Trains with Trainer, Lightning and timm, stops, resumes, and compares with torch's AdamW."""

import functools
import tempfile
from pathlib import Path

import lightning
import timm.optim
import timm.scheduler
import torch
import transformers
from lightning.pytorch.cli import LightningCLI
from page import recipe
from torch import nn

import scriptoptim as so

STEPS, STOP = 8, 4


def hugging_face(optimizer, folder, checkpoint, name="trainer"):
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
    if optimizer is so.AdamW:
        trainer = recipe(name, transformers=transformers, model=model, arguments=arguments, data=data)[
            "trainer"
        ]
    else:
        chosen = (optimizer, {"lr": 1e-3})
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=chosen)
    trainer.train(resume_from_checkpoint=checkpoint)
    return model.state_dict(), f"{folder}/checkpoint-{STOP}"


class Regression(lightning.LightningModule):
    def __init__(self, optimizer=None):
        super().__init__()
        self.optimizer = optimizer
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def pytorch_lightning(optimizer, folder, checkpoint, name=None, precision=None):
    torch.manual_seed(0)
    is_recipe = name and optimizer is so.AdamW
    model = recipe(name, YourModule=Regression)["Model"]() if is_recipe else Regression(optimizer)
    data = torch.utils.data.TensorDataset(torch.randn(4 * STOP, 4), torch.randn(4 * STOP, 1))
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=precision,
        max_epochs=STEPS // STOP,
        gradient_clip_val=0.5 if model.automatic_optimization else None,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=4), ckpt_path=checkpoint)
    return model.state_dict(), f"{folder}/step={STOP}.ckpt"


def check(name, train, is_exchanged=True):
    with tempfile.TemporaryDirectory() as root:
        expected, theirs = train(torch.optim.AdamW, Path(root, "torch"), None)
        unbroken, ours = train(so.AdamW, Path(root, "ours"), None)
        runs = {"unbroken": unbroken, "resumed": train(so.AdamW, Path(root, "resumed"), ours)[0]}
        if is_exchanged:
            runs["resumed from torch's checkpoint"] = train(so.AdamW, Path(root, "taken"), theirs)[0]
            runs["resumed by torch's AdamW"] = train(torch.optim.AdamW, Path(root, "given"), ours)[0]
    for run, weights in runs.items():
        torch.testing.assert_close(weights, expected)
        print(f"{name}, {run}: equals torch.optim.AdamW")


def check_muon():
    with tempfile.TemporaryDirectory() as root:
        unbroken, saved = hugging_face(so.AdamW, Path(root, "first"), None, "trainer_muon")
        resumed, _ = hugging_face(so.AdamW, Path(root, "second"), saved, "trainer_muon")
        state = torch.load(f"{saved}/optimizer.pt")["state"].values()
    torch.testing.assert_close(resumed, unbroken)
    assert sum("momentum_buffer" in entry for entry in state) == 9  # Eight in the blocks, and the positions.
    assert all("momentum_buffer" in entry or entry["step"] == STOP for entry in state)
    print("Trainer with Muon: resumes as if unbroken")


def check_cli():
    class Bare(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(1, 1)

    ours = recipe("lightning_cli", LightningCLI=LightningCLI)["CLI"]
    for cli, name, kind, more in [
        (LightningCLI, "torch.optim.AdamW", torch.optim.AdamW, []),
        (LightningCLI, "scriptoptim.AdamW", so.AdamW, ["--optimizer.max_grad_norm=2"]),
        (ours, "torch.optim.AdamW", torch.optim.AdamW, []),
        (ours, "AdamW", so.AdamW, ["--optimizer.max_grad_norm=2", "--optimizer.state_dtype=bfloat16"]),
    ]:
        flags = [f"--optimizer={name}", "--optimizer.lr=0.5", *more, "--trainer.logger=false"]
        opt = cli(Bare, args=flags, run=False).model.configure_optimizers()
        assert (type(opt), opt.defaults["lr"]) == (kind, 0.5) and (not more or opt.max_grad_norm == 2)
    print("LightningCLI: takes both AdamWs, and our arguments")


def check_timm():
    results = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        # A key bias has a gradient of pure rounding noise, whose signs would decide the cautious mask.
        sizes = {"num_classes": 3, "embed_dim": 16, "depth": 2, "num_heads": 2}
        model = timm.models.VisionTransformer(8, 4, qkv_bias=False, **sizes).double()
        if is_ours:
            opt = recipe("timm", model=model)["opt"]
            assert opt.kernel == "native"
        else:
            opt = timm.optim.create_optimizer_v2(
                model, "cadamw", lr=1e-3, weight_decay=0.05, layer_decay=0.75
            )
        scheduler = timm.scheduler.CosineLRScheduler(opt, STEPS, warmup_t=2)
        for step, images in enumerate(torch.randn(STEPS, 4, 3, 8, 8, dtype=torch.float64)):
            opt.zero_grad()
            nn.functional.cross_entropy(model(images), torch.tensor([0, 1, 2, 0])).backward()
            opt.step()
            scheduler.step(step + 1)
        results.append(model.state_dict())
    torch.testing.assert_close(*results)
    print("timm: equals its cautious AdamW")


if __name__ == "__main__":
    check_cli()
    check_timm()
    check("Trainer", hugging_face)
    check_muon()
    check("Lightning", pytorch_lightning)
    check("Lightning in bf16", functools.partial(pytorch_lightning, precision="bf16-mixed"))
    check("Lightning with so.schedules", functools.partial(pytorch_lightning, name="lightning"), False)
    check("Lightning, manually", functools.partial(pytorch_lightning, name="lightning_manual"), False)
