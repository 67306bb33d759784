"""Today's models, as they come, through save, train, eval, predict and export, beside an eager loop."""

import copy

import pytest
import stock_models
import torch
from runner_support import report, run, save_data, train
from safetensors.torch import load_file

import scriptoptim as so

IN_CI = ["llama_with_lora", "swin", "packed_lstm", "weight_norm"]
MAKERS = [
    pytest.param(make, id=make.__name__, marks=[] if make.__name__ in IN_CI else pytest.mark.slow)
    for make in stock_models.STOCK
]
OPTIONS = {"lr": 0.05, "momentum": 0.9}


def rows_of(data, rows):
    return {k: v[rows] for k, v in data.items()} if isinstance(data, dict) else [t[rows] for t in data]


def loss_of(model, loss, batch):
    return model(**batch).loss if loss is None else loss(model(*batch[:-1]), batch[-1])


def saved(path, model, loss, example):
    trained = [param for param in model.parameters() if param.requires_grad]
    so.save(so.SGD(trained, kernel="portable", **OPTIONS), path, model=model, loss=loss, example=example)
    return path


def without_dropout(model):
    """The runner seeds each step in its own way, so only a model that draws nothing can equal a loop."""
    for module in model.modules():
        for name in ("p", "dropout", "drop_prob", "dropout_prob", "attention_dropout"):
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 0.0)
    return model


@pytest.mark.parametrize("make", MAKERS)
def test_a_job_trains_and_is_deployed_as_its_eager_model(make, runner, tmp_path):
    model, loss, batch = make()
    untrained, data = copy.deepcopy(model), batch(12)
    path = saved(tmp_path / "job.pt", model, loss, batch(3))
    job, reference = so.load(path, kernel="portable"), torch.optim.SGD(model.train().parameters(), **OPTIONS)
    for step, rows in enumerate(torch.arange(12).split([4, 2, 4, 2])):
        own = rows_of(data, rows)
        torch.manual_seed(step)
        found = job.train_step(list(own.values()) if loss is None else own)
        torch.manual_seed(step)
        reference.zero_grad()
        (expected := loss_of(model, loss, own)).backward()
        reference.step()
        torch.testing.assert_close(found, expected.detach())
    so.save(job, path)

    file, out = save_data(tmp_path / "data.pt", data), tmp_path / "out.safetensors"
    evaluation = report(runner, "eval", path, "--data", file, "--batch-size", 12)
    assert evaluation["eval_loss"] == pytest.approx(loss_of(model.eval(), loss, data).item(), rel=1e-5)
    report(runner, "predict", path, "--data", file, "--out", out, "--batch-size", 12)
    output = model(**data) if loss is None else model(*data[:-1])
    name, expected = ("output", output) if torch.is_tensor(output) else ("logits", output.logits)
    torch.testing.assert_close(load_file(out)[name], expected, rtol=1e-4, atol=1e-5)
    assert "loss" not in load_file(out)

    report(runner, "export", path, "--out", out)
    untrained.load_state_dict(load_file(out), strict=True)
    torch.testing.assert_close(untrained.state_dict(), model.state_dict())


@pytest.mark.parametrize("make", MAKERS)
def test_the_runner_trains_it_as_an_eager_loop_does(make, runner, tmp_path):
    model, loss, batch = make()
    data, out = batch(10), tmp_path / "out.pt"
    path = saved(tmp_path / "job.pt", without_dropout(model), loss, batch(3))
    file = save_data(tmp_path / "data.pt", data)
    last = train(runner, path, file, out, "--batch-size", 4, "--no-shuffle", "--eval", file)[-1]
    reference = torch.optim.SGD(model.train().parameters(), **OPTIONS)
    for rows in torch.arange(10).split(4):
        reference.zero_grad()
        loss_of(model, loss, rows_of(data, rows)).backward()
        reference.step()
    report(runner, "export", out, "--out", tmp_path / "weights.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "weights.safetensors"), dict(model.state_dict()))
    assert ("eval_accuracy" in last) == (make is not stock_models.weight_norm)


def test_from_pretrained_loads_a_whole_export(runner, tmp_path):
    model, _, batch = stock_models.t5()  # Its embeddings are tied.
    data, job = batch(4), tmp_path / "job.pt"
    file = save_data(tmp_path / "data.pt", data)
    train(runner, saved(job, model, None, data), file, job)
    report(runner, "predict", job, "--data", file, "--out", tmp_path / "out")
    model.config.save_pretrained(tmp_path)
    report(runner, "export", job, "--out", tmp_path / "model.safetensors")
    tuned = type(model).from_pretrained(tmp_path)(**data).logits
    torch.testing.assert_close(tuned, load_file(tmp_path / "out")["logits"], rtol=1e-4, atol=1e-5)


def test_peft_loads_an_exported_adapter(runner, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    base, _, batch = stock_models.bert()
    lora = LoraConfig(r=2, target_modules=["query", "value"], task_type="SEQ_CLS")
    model, data, job = get_peft_model(copy.deepcopy(base), lora), batch(8), tmp_path / "job.pt"
    file = save_data(tmp_path / "data.pt", data)
    train(runner, saved(job, model, None, data), file, job, "--epochs", 9)
    inputs = {name: data[name] for name in ("input_ids", "attention_mask")}
    report(runner, "predict", job, "--data", save_data(file, inputs), "--out", tmp_path / "out")

    lora.save_pretrained(tmp_path)
    export = ["export", job, "--trainable", "--out", tmp_path / "adapter_model.safetensors"]
    report(runner, *export, "--prefix", ".modules_to_save.default.=.", "--prefix", ".default.=.")
    before, tuned = base(**inputs).logits, PeftModel.from_pretrained(base, tmp_path)(**inputs).logits
    torch.testing.assert_close(tuned, load_file(tmp_path / "out")["logits"])
    assert not torch.allclose(tuned, before, atol=1e-2)


def test_a_bf16_base_with_a_float32_adapter_accumulates(runner, tmp_path):
    model, _, batch = stock_models.llama_with_lora()
    for param in model.parameters():
        param.data = param.data.normal_(std=0.1) if param.requires_grad else param.data.bfloat16()
    job, file = saved(tmp_path / "job.pt", model, None, batch(3)), save_data(tmp_path / "data.pt", batch(13))
    assert train(runner, job, file, job, "--batch-size", 4, "--accumulate", 2)[-1]["steps"] == 2


def test_prefixes_rename_each_weight_once(runner, tmp_path):
    model, loss, batch = stock_models.weight_norm()
    export = ["export", saved(tmp_path / "job.pt", model, loss, batch(4)), "--out", out := tmp_path / "out"]
    report(runner, *export, "--prefix", "0.=3.", "--prefix", "3.=0.", "--prefix", "=all.")
    found = load_file(out)
    torch.testing.assert_close([found["0.bias"], found["3.bias"]], [model[3].bias, model[0].bias])
    assert "all.1.running_mean" in found
    for prefix, cause in [("7.=a", "prefix '7.'"), ("0.=3.", "a name that is taken"), ("0.", "OLD=NEW")]:
        result = run([runner, *export, "--prefix", prefix])
        assert result.returncode == 2 and cause in result.stderr
    assert load_file(out).keys() == found.keys()
