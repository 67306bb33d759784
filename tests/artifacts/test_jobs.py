"""Models saved as jobs, against the same models trained eagerly by torch.optim."""

import copy
import warnings

import job_models as models
import pytest
import torch
from job_models import CASES
from torch import nn

import scriptoptim as so
from scriptoptim.scripted import jit

OPTIONS = {"lr": 0.05, "momentum": 0.9}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.pt"


def parameters(model, loss):
    return [*model.parameters(), *(loss.parameters() if isinstance(loss, nn.Module) else ())]


def save(path, model, loss=None, given=None):
    opt = so.SGD(parameters(model, loss), **OPTIONS, kernel="portable")
    so.save(opt, path, model=model if given is None else given, loss=loss)
    return path


def trace(model, *inputs):
    # Tracing runs the model, which must not count as training.
    before = copy.deepcopy(model.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = jit.trace(model, inputs, check_trace=False)
    model.load_state_dict(before)
    return traced


def check_training(path, model, loss, batch):
    """Four steps by stock torch, a save, and four more with the native kernel."""
    reference = torch.optim.SGD(parameters(model, loss), **OPTIONS)
    for native in (False, True):
        job = so.load(path, kernel="native") if native else jit.load(path)
        for seed in range(4):
            torch.manual_seed(seed)
            # Optimising a loaded job takes a second, so only one of the two pays for it.
            with jit.optimized_execution(not native):
                found = job.train_step(batch)
            torch.manual_seed(seed)
            expected = model(*batch) if loss is None else loss(model(*batch[:-1]), batch[-1])
            reference.zero_grad()
            expected.backward()
            reference.step()
            torch.testing.assert_close(found, expected.detach())
        so.save(job, path)
    torch.testing.assert_close(job.params(), parameters(model, loss))
    torch.testing.assert_close(dict(job.model.state_dict()), dict(model.state_dict()))
    return job


@pytest.mark.parametrize("case", CASES)
def test_trains_as_eager_does(case, path):
    model, loss, batch = CASES[case]()
    job = check_training(save(path, model, loss), model, loss, batch)
    inputs = batch if loss is None else batch[:-1]
    torch.testing.assert_close(job.eval()(*inputs), model.eval()(*inputs))


@pytest.mark.parametrize(
    "case", ["two-inputs", "frozen", "tied", "batch-norm", "dropout", "sparse", "no-loss"]
)
def test_a_traced_model(case, path):
    model, loss, batch = CASES[case]()
    traced = trace(model, *(batch if loss is None else batch[:-1]))
    check_training(save(path, model, loss, traced), model, loss, batch)


@pytest.mark.parametrize("form", ["eager", "scripted", "traced"])
def test_a_job_knows_the_keys_of_the_eager_state_dict(form, path):
    model = models.shared_layer().append(nn.BatchNorm1d(2))
    model[0].register_buffer("table", torch.ones(3), persistent=False)
    model[1].register_buffer("table", torch.ones(3))
    given = (
        trace(model, models.x()) if form == "traced" else jit.script(model) if form == "scripted" else model
    )
    names = jit.load(save(path, model, nn.MSELoss(), given)).weight_names
    assert names == {name: name for name in model.state_dict()}


def test_a_job_follows_a_state_dict_that_renames(path):
    model = models.mlp()
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(old=state.pop("0.bias")))
    names = jit.load(save(path, model, nn.MSELoss())).weight_names
    assert names["old"] == "0.bias" and "0.bias" not in names


def test_a_scripted_model_and_loss(path):
    model, loss, batch = CASES["tied"]()
    check_training(save(path, model, jit.script(loss), jit.script(model)), model, loss, batch)


def test_a_model_loaded_from_a_file(path):
    model, loss, batch = CASES["batch-norm"]()
    jit.save(jit.script(model), path)
    check_training(save(path, jit.load(path), loss), model, loss, batch)


def test_the_model_of_a_job_takes_a_new_optimizer(path):
    model, loss, batch = CASES["two-inputs"]()
    check_training(save(path, jit.load(save(path, model, loss)).model, loss), model, loss, batch)


def test_an_optimizer_over_part_of_the_model_saved_in_mid_run(path):
    model, loss, (x, y) = CASES["batch-norm"]()
    opt = so.AdamW(model[-1].parameters(), lr=0.1, kernel="portable")

    def step():
        model.zero_grad()
        loss(model(x), y).backward()
        opt.step()

    step()
    so.save(opt, path, model=model, loss=loss)
    job = jit.load(path)
    for _ in range(3):
        step()
        job.train_step([x, y])
    torch.testing.assert_close(dict(job.model.state_dict()), dict(model.state_dict()))


def test_gradients_are_none_where_eager_has_none_and_step_nothing(path):
    model, loss, (x, y) = CASES["unused"]()
    model.odd.bias.requires_grad_(False)
    job = jit.load(save(path, model, loss))
    for _ in range(4):
        with torch.no_grad():
            _, grads = job.gradients([x, y])
            assert not torch.is_grad_enabled()
        model.zero_grad()
        loss(model(x), y).backward()
        torch.testing.assert_close(grads, [param.grad for param in model.parameters()])
    assert all(param.grad is None for param in job.params())


def test_a_sparse_gradient_stays_sparse(path):
    model, loss, batch = CASES["sparse"]()
    job = jit.load(save(path, model, loss))
    assert [job.gradients(batch)[1][0].is_sparse for _ in range(4)] == [True] * 4


def test_the_mode_of_each_layer_is_kept(path):
    model, loss, batch = CASES["batch-norm"]()
    model[1].eval()
    check_training(save(path, model, loss), model, loss, batch)


def test_forward_takes_the_models_own_arguments(path):
    model, loss, (x, _) = CASES["keywords"]()
    job = jit.load(save(path, model, loss))
    options = {"extras": models.Extras(x), "dims": (1, 0), "floor": 0.1, "dtype": torch.float64}
    torch.testing.assert_close(job(x, **options), model(x, **options))


@pytest.mark.parametrize(
    ("model", "message"),
    [(models.mlp(), r"shape \[8, 2\], but must be a scalar"), (models.TwoOutputs(), "saved with no loss")],
)
def test_a_job_with_no_loss_serves_but_does_not_train(model, message, path):
    job, x = jit.load(save(path, model)), models.x()
    torch.testing.assert_close(job(x), model(x))
    with pytest.raises(jit.Error, match=message):
        job.train_step([x])


def test_a_bad_batch_changes_nothing(path):
    model, loss, batch = CASES["two-inputs"]()
    job = jit.load(save(path, model, loss))
    with pytest.raises(
        jit.Error, match=r"has 2 tensors, but the job takes \(ids, features\) and then the target"
    ):
        job.train_step(batch[1:])
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="out of range"):
            job.train_step([batch[0] + 7, *batch[1:]])
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(job.params(), list(model.parameters()), rtol=0, atol=0)


def test_a_model_that_will_not_script_is_told_to_trace(path):
    model, batch = models.Unscriptable(), [models.x(), models.y()]
    with pytest.raises(TypeError, match=r"(?s)does not compile.*job_models\.py.*example=batch"):
        save(path, model, nn.MSELoss())
    assert not path.exists()
    check_training(save(path, model, nn.MSELoss(), trace(model, batch[0])), model, nn.MSELoss(), batch)


class CallsPython(nn.Linear):
    def forward(self, x):
        return models.Clipped.apply(nn.functional.linear(x, self.weight, self.bias))


@pytest.mark.parametrize("traced", [False, True])
def test_a_model_that_calls_python_is_refused(traced, path):
    model = CallsPython(4, 2)
    with pytest.raises(TypeError, match="Clipped"):
        save(path, model, nn.MSELoss(), trace(model, models.x()) if traced else None)
    assert not path.exists()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.MSELoss, r"pass MSELoss\(\)"),
        ("mse", "loss is a str"),
        (lambda output: output.sum(), "must take the arguments"),
        (nn.TripletMarginLoss(), "one target"),
    ],
)
def test_a_loss_that_does_not_fit_is_named(loss, message, path):
    with pytest.raises(TypeError, match=message):
        save(path, models.mlp(), loss)


def test_the_optimizer_of_another_model_is_refused(path):
    model = models.mlp()
    with pytest.raises(ValueError, match="parameter 0 is not the model's"):
        save(path, model, nn.MSELoss(), copy.deepcopy(model))
