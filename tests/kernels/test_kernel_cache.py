"""How the native kernel is chosen, generated, compiled and kept."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from notebook import define
from reference import described, source_of
from targets import assert_stepped

import scriptoptim as so
from scriptoptim._native import cache, cpu, kernels, places, toolchain
from scriptoptim._native.fingerprint import fingerprint
from scriptoptim._native.graphs import update_graph
from scriptoptim.scripted import jit

ONE_STEP = """
import torch, scriptoptim as so
param = torch.ones(3)
opt = so.SGD([param], lr=0.5)
opt.step(grads=[torch.ones(3)])
print(opt.kernel, param.sum().item())
"""


def sgd(**arguments):
    return so.SGD([torch.ones(3)], **arguments)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Holds only the part that all rules share, which takes long to build."""
    library = cache.build_library()
    monkeypatch.setenv("SCRIPTOPTIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)
    places.cache_dir().mkdir(parents=True)
    (places.cache_dir() / library.name).symlink_to(library)
    kernels._tell_once.cache_clear()
    return places.cache_dir()


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_name_does_not_depend_on_the_executor_s_setting(tmp_path):
    opt = so.Adam([torch.ones(3)], kernel="portable")
    so.save(opt, tmp_path / "opt.pt")
    with jit.optimized_execution(False):
        name = fingerprint(update_graph(source_of(jit.load(str(tmp_path / "opt.pt"))).module))
    assert name == fingerprint(update_graph(source_of(opt).module))


def test_processes_that_start_together_compile_once(empty_cache, tmp_path, monkeypatch):
    calls = tmp_path / "calls"
    monkeypatch.setenv(
        "CXX", shlex.join(["sh", "-c", f'echo >> {calls}; exec "$@"', "sh", *toolchain.compiler()])
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-W", "error", "-c", ONE_STEP], **pipes) for _ in range(3)]
    try:
        outputs, logs = zip(*(child.communicate(timeout=500) for child in children), strict=True)
    finally:
        for child in children:
            child.kill()
    assert outputs == ("native 1.5\n",) * 3, logs
    (line,) = "".join(logs).splitlines()
    assert line.startswith("scriptoptim: compiling the native kernel for SGD")
    assert calls.read_text() == "\n"
    assert len([name for name in os.listdir(empty_cache / "kernels") if not name.endswith(".lock")]) == 1

    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sgd().kernel == "native"


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("PATH", "", "no C++ compiler: install"),
        ("CXX", "no-such-compiler", "CXX names 'no-such-compiler'"),
        ("CXX", shutil.which("false"), "failed with status 1"),
        ("SCRIPTOPTIM_CACHE", __file__, "cannot write to the cache"),
    ],
)
def test_falls_back_and_says_why_once(empty_cache, monkeypatch, caplog, variable, value, reason):
    if variable == "PATH":
        monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    for _ in range(2):
        opt = sgd(lr=0.5)
        opt.step(grads=[torch.ones(3)])
        assert (opt.kernel, opt.module.params()[0].tolist()) == ("portable", [0.5] * 3)
    (told,) = [line for line in warnings_in(caplog) if "running the portable kernel" in line]
    assert reason in told
    with pytest.raises(RuntimeError, match="the native kernel cannot be had") as caught:
        sgd(kernel="native")
    assert reason in str(caught.value)
    assert not list(empty_cache.glob("kernels/*.so"))


def in_a_new_process(before=()):
    done = subprocess.run(
        [*before, sys.executable, "-c", ONE_STEP], capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@pytest.mark.parametrize("length", [0, 5000])
def test_a_kernel_that_is_cut_short_is_built_again(empty_cache, length):
    module = sgd(kernel="portable").module
    path = cache.prepare(source_of(module), cpu.usable_sets()[0])()
    whole = path.read_bytes()
    path.write_bytes(whole[:length])
    assert "it is damaged" in cache.library().try_kernel(str(path))  # As for a host that cannot build.
    assert sgd(kernel="native").kernel == "native"
    assert len(path.read_bytes()) == len(whole)


def test_a_library_that_is_cut_short_is_not_loaded(empty_cache, monkeypatch):
    sgd(kernel="native")
    library = cache.build_library()
    start = library.read_bytes()[:5000]
    library.unlink()
    library.write_bytes(start)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert in_a_new_process()[0] == "portable 1.5\n"


def test_a_cache_that_cannot_be_read_gives_the_portable_kernel(empty_cache):
    as_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all"]
    empty_cache.chmod(0)
    try:
        output, log = in_a_new_process(before=as_a_user * (os.geteuid() == 0))
    finally:
        empty_cache.chmod(0o700)
    assert output == "portable 1.5\n"
    assert "cannot read the cache" in log


def with_a_fault_in(instruction_sets, old, new, monkeypatch):
    source, compile_kernel = cpu.source, cpu.compile_kernel

    def faulty(rule, instruction_set, output):
        with monkeypatch.context() as patch:
            if instruction_set in instruction_sets:
                patch.setattr(cpu, "source", lambda rule: source(rule).replace(old, new))
            compile_kernel(rule, instruction_set, output)

    monkeypatch.setattr(cpu, "compile_kernel", faulty)


FAULTS = [
    (
        "{ return &scriptoptim",
        "{ void nowhere(); nowhere(); return &scriptoptim",
        "undefined reference to .nowhere",
    ),
    (
        "cpu::sum_of_squares,",
        "[](const char*, Format, Index, Index) { return 0.0; }, ",
        "it computes wrongly",
    ),
]


@pytest.mark.skipif(len(cpu.usable_sets()) < 2, reason="this CPU has one instruction set")
@pytest.mark.parametrize(("old", "new", "cause"), FAULTS, ids=["link", "trial"])
def test_the_next_instruction_set_comes_before_the_portable_kernel(
    empty_cache, monkeypatch, caplog, old, new, cause
):
    widest, following = cpu.usable_sets()[:2]
    with_a_fault_in([widest], old, new, monkeypatch)
    opt = sgd(lr=0.5)
    opt.step(grads=[torch.ones(3)])
    assert_stepped(opt, "native", 1)
    assert re.search(f"SGD runs on {following} and not on {widest}: .*{cause}", caplog.text, re.DOTALL)


@pytest.mark.parametrize(("old", "new", "cause"), FAULTS, ids=["link", "trial"])
def test_a_build_reports_only_a_kernel_that_works(empty_cache, monkeypatch, old, new, cause):
    monkeypatch.setattr(cpu, "usable_sets", lambda: ["default"])
    with_a_fault_in(["default"], old, new, monkeypatch)
    with pytest.raises(RuntimeError, match=cause):
        kernels.build_kernel(source_of(sgd(kernel="portable")))


def test_the_first_optimizer_shows_how_far_it_is_and_builds_no_cuda(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPTOPTIM_CACHE", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output, log = in_a_new_process()
    assert output == "native 1.5\n"
    first, *steps = log.splitlines()
    assert "compiling the native library and the kernel for SGD" in first
    assert [line.split()[1] for line in steps] == ["[1/2]", "[2/2]"]
    assert [path.name for path in places.cache_dir().glob("*.so")] == [cache.LIBRARY]


def test_portable_never_compiles(empty_cache, caplog):
    assert sgd(kernel="portable").kernel == "portable"
    assert not (empty_cache / "kernels").exists()
    assert not warnings_in(caplog)


def test_the_environment_decides_what_auto_means(monkeypatch, tmp_path):
    so.save(sgd(kernel="native"), path := tmp_path / "opt.pt")
    monkeypatch.setenv("SCRIPTOPTIM_KERNEL", "portable")
    assert (sgd().kernel, sgd(kernel="native").kernel) == ("portable", "native")
    assert described(so.load(path))["kernel"] == "portable"
    monkeypatch.setenv("SCRIPTOPTIM_KERNEL", "native")
    assert (sgd().kernel, sgd(kernel="portable").kernel) == ("native", "portable")
    with pytest.raises(RuntimeError, match="Muon has no native kernel"):
        so.Muon([torch.ones(3, 3)])
    monkeypatch.setenv("SCRIPTOPTIM_KERNEL", "fast")
    with pytest.raises(ValueError, match="SCRIPTOPTIM_KERNEL is 'fast', but must be"):
        sgd()
    with pytest.raises(ValueError, match="kernel is 'fused', but must be"):
        so.load(path, kernel="fused")


def test_a_built_in_rule_with_no_native_kernel_is_quiet(empty_cache, caplog):
    assert so.Muon([torch.ones(3, 3)]).kernel == "portable"
    assert not warnings_in(caplog)


def test_rules_are_named_by_their_mathematics():
    def name(kind):
        return fingerprint(update_graph(source_of(kind([torch.ones(1)], kernel="portable")).module))

    assert name(so.Adam) == name(so.AdamW) != name(so.SGD)


def test_a_rule_with_more_scalars_than_a_kernel_holds_steps_portably():
    scalars = {f"s{index}": float(index) for index in range(18)}
    counting = [f"batch.scalars['{name}'] += 1.0" for name in scalars]
    rule = define(
        *counting, "torch._foreach_add_(p, g, alpha=batch.scalars['s17'])", attributes={"scalars": scalars}
    )
    opt = rule([param := torch.zeros(3)], kernel="native")
    for _ in range(3):
        opt.step(grads=[torch.ones(3)])
    assert_stepped(opt, "portable", 1)
    assert param.tolist() == [18 + 19 + 20] * 3
