"""The job's part of c_api.h, called as another language calls it."""

import copy
import ctypes
import json
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p

import job_models
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import scriptoptim as so
from scriptoptim._runner.build import LIBRARY, build_package

TRAINING, EVALUATION = 0, 1


class View(ctypes.Structure):
    """A DLTensor, of float32 on the CPU."""

    _fields_ = (
        *[("data", c_void_p), ("device", c_int * 2), ("ndim", c_int), ("dtype", ctypes.c_uint8 * 4)],
        *[("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)],
    )


class Named(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("view", View))


def views(tensors):
    def pointer(tensor):
        shape, strides = ((c_int64 * tensor.dim())(*numbers) for numbers in (tensor.shape, tensor.stride()))
        return ctypes.pointer(View(tensor.data_ptr(), (1, 0), tensor.dim(), (2, 32, 1, 0), shape, strides))

    pointers = [None if tensor is None else pointer(tensor) for tensor in tensors]
    array = (POINTER(View) * len(tensors))(*pointers)
    array.kept_alive = tensors
    return array, c_size_t(len(tensors))


class Job:
    def __init__(self, path):
        self.library, self.handle = ctypes.CDLL(str(build_package() / LIBRARY)), c_void_p()
        self.library.scriptoptim_last_error.restype = c_char_p
        self.check(self.library.scriptoptim_load(bytes(path), 0, byref(self.handle)))

    def check(self, status):
        if status:
            raise RuntimeError(self.library.scriptoptim_last_error().decode())

    def call(self, name, *arguments):
        self.check(getattr(self.library, f"scriptoptim_{name}")(self.handle, *arguments))

    def number(self, name, *arguments):
        self.call(name, *arguments, byref(value := c_double()))
        return value.value

    def tensors(self, name, *arguments):
        self.call(name, *arguments, byref(first := POINTER(Named)()), byref(count := c_size_t()))
        found = {}
        for each in first[: count.value]:
            shape = torch.Size(each.view.shape[: each.view.ndim])
            memory = (ctypes.c_float * shape.numel()).from_address(each.view.data + each.view.byte_offset)
            found[each.name.decode()] = torch.frombuffer(memory, dtype=torch.float32).view(shape).clone()
        return found


@pytest.fixture
def opened(tmp_path):
    def opened(model, rule=so.AdamW, loss=nn.functional.mse_loss, **options):
        opt = rule(model.parameters(), kernel="portable", **options)
        so.save(opt, tmp_path / "job.pt", model=model, loss=loss)
        return Job(tmp_path / "job.pt")

    return opened


@pytest.mark.parametrize("rule", ["AdamW", "LBFGS", "ScheduleFreeAdamW"])
def test_steps_modes_and_export_equal_python_s(rule, opened, tmp_path):
    model, x, y = job_models.mlp(nn.BatchNorm1d(6), nn.Dropout(0.3)), job_models.x(), job_models.y()
    model[0].bias = None  # Before a batch norm its gradient is all rounding, which Adam would amplify.
    job = opened(model.eval(), getattr(so, rule), lr=0.01)
    opt = (getattr(torch.optim, rule, None) or getattr(so, rule))(model.train().parameters(), lr=0.01)

    def closure():
        opt.zero_grad()
        (loss := nn.functional.mse_loss(model(x), y)).backward()
        return loss

    for step in range(3):
        job.check(job.library.scriptoptim_set_seed(c_uint64(step)))
        found = job.number("train_step", *views([x, y]))
        predicted = job.tensors("forward", EVALUATION, *views([x]))
        torch.manual_seed(step)
        getattr(opt, "train", lambda: None)()
        assert found == pytest.approx(opt.step(closure).item(), rel=1e-5)
    torch.testing.assert_close(job.tensors("params"), dict(model.named_parameters()), rtol=1e-4, atol=1e-4)

    torch.manual_seed(0)
    found = job.number("loss", TRAINING, *views([x, y]))
    job.call("export", bytes(tmp_path / "out"), 0, (c_char_p * 2)(b"", b"net."), c_size_t(1))
    evaluated = copy.deepcopy(model).eval()
    evaluated.load_state_dict({k.removeprefix("net."): v for k, v in load_file(tmp_path / "out").items()})
    expected = nn.functional.mse_loss(evaluated(x), y).item()
    assert job.number("loss", EVALUATION, *views([x, y])) == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(job.tensors("forward", EVALUATION, *views([x])), {"output": evaluated(x)})
    assert not torch.equal(
        predicted["output"], evaluated(x)
    )  # The loss in training mode moved the statistics.
    torch.manual_seed(0)
    assert found == pytest.approx(closure().item(), rel=1e-4)


def test_a_skipped_step_leaves_the_buffers(opened, tmp_path):
    model, x = job_models.mlp(nn.BatchNorm1d(6)), job_models.x()
    job = opened(model, skip_nonfinite=True)
    job.number("train_step", *views([x * torch.nan, job_models.y()]))
    torch.testing.assert_close(job.tensors("forward", EVALUATION, *views([x]))["output"], model.eval()(x))
    job.call("describe", byref(text := c_char_p()))
    assert json.loads(text.value)["skipped"] == 1


def test_no_write_replaces_the_job_by_its_export_or_by_nan(opened, tmp_path):
    job, path = opened(job_models.mlp()), tmp_path / "job.pt"
    before = path.read_bytes()
    with pytest.raises(RuntimeError, match="which is the job"):
        job.call("export", bytes(path), 0, None, c_size_t(0))
    job.number("train_step", *views([job_models.x() * torch.nan, job_models.y()]))
    for call in (("save", bytes(path)), ("export", bytes(tmp_path / "out"), 0, None, c_size_t(0))):
        with pytest.raises(RuntimeError, match=r"cannot write.*parameter 0 is NaN"):
            job.call(*call)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_a_job_trains_the_caller_s_own_memory(opened):
    model, x, y = job_models.mlp(), job_models.x(), job_models.y()
    job, mine = opened(model, so.SGD, lr=1.0), [torch.zeros_like(param) for param in model.parameters()]
    job.call("resume", *views(mine))
    job.number("train_step", *views([x, y]))
    nn.functional.mse_loss(model(x), y).backward()
    torch.testing.assert_close(mine, [param - param.grad for param in model.parameters()])


def test_an_optional_input_is_left_out_and_no_input_is_written(opened):
    model, x = job_models.OptionalInputs(), job_models.x()
    torch.testing.assert_close(
        opened(model).tensors("forward", TRAINING, *views([x, None]))["output"], model(x)
    )
    before = x.clone()
    opened(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2))).tensors("forward", TRAINING, *views([x]))
    assert torch.equal(x, before)


def test_each_mistake_is_named(opened, tmp_path):
    model, x, y = job_models.mlp(), job_models.x(), job_models.y()
    job = opened(model)
    for batch, cause in [
        ([], "lacks its target"),
        ([y], "lacks the model's input 'input'; its last tensor is the target"),
        ([x, x, y], "at most 1 inputs, but got 2"),
        ([y, y], "shapes cannot be multiplied"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            job.number("train_step", *views(batch))
    with pytest.raises(RuntimeError, match="no scriptoptim_mode"):
        job.number("loss", 2, *views([x, y]))
    with pytest.raises(RuntimeError, match="must be 1 to 4096"):
        job.check(job.library.scriptoptim_set_threads(0))
    torch.testing.assert_close(job.tensors("params"), dict(model.named_parameters()), rtol=0, atol=0)

    so.save(so.SGD(model.parameters(), lr=1.0, kernel="portable"), tmp_path / "opt.pt")
    plain = Job(tmp_path / "opt.pt")
    with pytest.raises(RuntimeError, match="no model"):
        plain.number("train_step", *views([x, y]))
    last = plain.tensors("params")[""]
    plain.call("step", *views([None, None, None, last]), None)
    assert not plain.tensors("params")[""].any()


def test_a_job_that_is_in_backward_gives_the_bits_of_a_step_afterwards(opened, tmp_path):
    x, y, found = torch.randn(5, 200), torch.randn(5, 3), []
    for in_backward in (False, True):
        torch.manual_seed(0)
        job = opened(nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 3)), in_backward=in_backward)
        for _ in range(3):
            job.number("train_step", *views([x, y]))
        job.call("save", bytes(tmp_path / "out.pt"))
        saved = so.load(tmp_path / "out.pt", kernel="portable")
        found.append((saved.params(), saved.get_state()))
    torch.testing.assert_close(*found, rtol=0, atol=0)
