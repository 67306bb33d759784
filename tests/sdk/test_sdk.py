"""Programs in C and C++ that are built against an SDK which has been moved."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import LONG, PORTABLE_ONLY
from runner_support import python_loop, run
from safetensors.torch import load_file
from torch.optim import lr_scheduler

import scriptoptim as so
from scriptoptim import _cli
from scriptoptim._native import cpu, places, toolchain
from scriptoptim._optim import BUILT_IN
from scriptoptim._sdk import folder as sdk_folder

# Each rule's kernels take seconds to compile.
RULES = list(BUILT_IN) if LONG else ["AdamW", "Adagrad", "LBFGS"]
EXAMPLE = Path(__file__).parents[2] / "tools" / "examples" / "sdk" / "main.c"
VERSION = ".".join(re.findall(r"\d+", torch.__version__)[:3])


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdk")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sdk_folder, "BUILT_IN", {name: BUILT_IN[name] for name in RULES})
        assert _cli.main(["build", "--sdk", str(folder / "built")]) == 0
    yield (folder / "built").rename(folder / "moved here")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def programs(sdk):
    source, folder = Path(__file__).parent / "application", sdk.parent / "build"
    subprocess.run(["cmake", "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={sdk}"], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder


def flags(sdk, package, *which):
    env = {**os.environ, "PKG_CONFIG_PATH": str(sdk / "lib" / "pkgconfig")}
    return shlex.split(subprocess.check_output(["pkg-config", *which, package], env=env, text=True))


def compiled(sdk, source):
    program, found = sdk.parent / source.stem, flags(sdk, "scriptoptim-c", "--cflags", "--libs")
    subprocess.run(
        ["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", source, "-o", program, *found], check=True
    )
    return program


@pytest.fixture(scope="module")
def example(sdk):
    return compiled(sdk, EXAMPLE)


def lines(*arguments, **options):
    result = run(arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def start(*shape):
    return (torch.arange(float(torch.Size(shape).numel())) + 1).sin().view(shape).clone().requires_grad_()


def trained(opt, steps=5, scheduler=None, limit=None):
    """As by_name.cpp trains."""
    params = [param for group in opt.param_groups for param in group["params"]]

    def closure():
        opt.zero_grad()
        loss = sum((param - 2).cosh().sum() for param in params)
        loss.backward()
        if limit:
            torch.nn.utils.clip_grad_norm_(params, limit)
        for param in params if isinstance(opt, torch.optim.SparseAdam) else ():
            param.grad = param.grad.to_sparse(1)
        return loss

    for _ in range(steps):
        with torch.sparse.check_sparse_tensor_invariants():
            opt.step(closure)
        if scheduler:
            scheduler.step()
    return params


def test_cpp_makes_each_rule_as_python_does(programs, tmp_path):
    described = map(json.loads, lines(programs / "by_name", "rules", *RULES, cwd=tmp_path))
    for rule, said in zip(RULES, described, strict=True):
        opt = BUILT_IN[rule]([start(3, 4), start(5, 2)], lr=0.1)
        getattr(opt, "train", lambda: None)()
        torch.testing.assert_close(so.load(tmp_path / f"{rule}.pt").params(), trained(opt), msg=rule)
        assert said == json.loads(opt.module.describe())
        assert said["last_step"]["native"] == (0 if rule in PORTABLE_ONLY else 2)


def test_cpp_with_groups_options_and_schedules(programs, tmp_path):
    groups, variant, model = map(json.loads, lines(programs / "by_name", "recipes", cwd=tmp_path))

    rest = {"params": [start(5), start()], "lr": 0.01, "weight_decay": 0}
    opt = torch.optim.AdamW([{"params": [start(2, 3, 4)]}, rest], 0.1, (0.9, 0.95), amsgrad=True)
    stages = [lr_scheduler.LinearLR(opt, 0.1, total_iters=2), lr_scheduler.CosineAnnealingLR(opt, 10)]
    scheduler = lr_scheduler.SequentialLR(opt, stages, [2])
    module = so.load(tmp_path / "groups.pt")
    torch.testing.assert_close(module.params(), trained(opt, 5, scheduler, 1.0))
    assert (groups["last_step"], groups["names"]) == ({"native": 3, "portable": 0}, ["body", "", ""])
    for _ in range(3):  # Its checkpoint is an ordinary artifact.
        module.step([(param.detach() - 2).sinh() for param in module.params()])
    torch.testing.assert_close(module.params(), trained(opt, 3, scheduler, 1.0))

    cycle = so.schedules.OneCycleLR(0.5, 9, anneal_strategy="linear")
    opt = so.AdamW(
        [{"params": [start(64, 128)], "cautious": True}], state_dtype=torch.bfloat16, schedule=cycle
    )
    module = so.load(tmp_path / "variant.pt")
    torch.testing.assert_close(module.params(), trained(opt))
    assert module.get_state()["state.0.exp_avg"].dtype == torch.bfloat16
    assert variant == json.loads(opt.module.describe())

    module = so.load(tmp_path / "model.pt")
    torch.testing.assert_close(module.params(), trained(torch.optim.AdamW([start(3)])))
    assert (model["kernel"], model["names"], list(module.host_state)) == (
        "portable",
        ["weight"],
        ["buffers.seen"],
    )


def test_cpp_names_each_mistake(programs):
    assert lines(programs / "by_name", "errors") == [
        f"there is no optimizer '../schedules'; there are {', '.join(sorted(RULES))}",
        "beta1 is 1, but must be at least 0 and below 1",
        "StepLR's step_size must be positive, but got 0",
        "the optimizer got no parameters",
        "parameter 1 is parameter 0 again",
        "parameter 0 is not a leaf, so it gets no gradient",
        "parameter 1 is an undefined tensor",
        "AdamW cannot step parameter 0, which is not a dense tensor",
        "group 0 has 1 names for 2 parameters",
        "LBFGS takes one parameter group, but got 2",
    ]


@pytest.mark.parametrize("capability", cpu.usable_sets())
def test_the_c_example_equals_torch_on_each_instruction_set(example, capability):
    env = {"ATEN_CPU_CAPABILITY": capability, "LD_DEBUG": "files"}
    result = run([example], env)
    assert result.returncode == 0, result.stderr
    line, description = result.stdout.splitlines()
    assert re.search(rf"moved here/.*kernels/\w+-{capability}\.so", result.stderr)
    assert json.loads(description)["last_step"] == {"native": 1, "portable": 0}
    fitted, x = torch.zeros(2, requires_grad=True), torch.arange(-2.0, 3)
    opt = torch.optim.AdamW([fitted], lr=0.1)
    for _ in range(200):
        opt.zero_grad()
        (fitted[0] * x + fitted[1] - (3 * x + 1)).square().sum().backward()
        opt.step()
    torch.testing.assert_close(torch.tensor([float(n) for n in re.findall(r"[\d.]+", line)]), fitted.detach())


def test_the_c_example_trains_the_digits_as_a_python_loop_does(sdk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = runpy.run_path(EXAMPLE.with_name("digits_job.py"))["model"]
    printed = lines(compiled(sdk, EXAMPLE.with_name("digits.c")))
    first, last = ([float(number) for number in re.findall(r"\d\.\d+", printed[i])] for i in (0, -1))

    rows, opt = torch.tensor(np.loadtxt("digits.txt")).float(), torch.optim.AdamW(model.parameters(), 3e-3)
    torch.manual_seed(0)
    loss = python_loop(model, opt, (rows[:1440, :64] / 16, rows[:1440, 64].long()), 1, 32)
    assert first[0] == pytest.approx(loss, rel=1e-4)
    model.load_state_dict(load_file("digits.safetensors"))
    accuracy = (model.eval()(rows[1440:, :64] / 16).argmax(1) == rows[1440:, 64]).float().mean().item()
    assert last[1] == pytest.approx(accuracy, abs=1e-4) and accuracy > 0.95
    assert json.loads(so.load("trained.pt").describe())["steps"] == 45 * len(printed)


@pytest.fixture(scope="module")
def from_c(programs):
    return dict(line.split(": ", 1) for line in lines(programs / "from_c", cwd=programs))


def test_c_schedules_saves_and_resumes(from_c, programs):
    memory, slopes = torch.arange(1.0, 9), torch.tensor([1.0, -2, 3, -4, 5, -6])
    matrix, vector = memory[:6].view(2, 3).t(), memory[6:]
    opt = torch.optim.AdamW([{"params": [matrix]}, {"params": [vector], "weight_decay": 0.5}])
    scheduler = lr_scheduler.OneCycleLR(opt, [0.1, 0.2], 10, anneal_strategy="linear")
    for step in range(4):
        matrix.grad, vector.grad = slopes.view(3, 2).clone(), slopes[:2].clone()
        if step == 3:
            opt.param_groups[0]["weight_decay"], vector.grad = 0.5, None
        norm = torch.nn.utils.clip_grad_norm_([matrix, vector], 2)
        opt.step()
        scheduler.step()
    torch.testing.assert_close(torch.tensor(list(map(float, from_c["resumed"].split()))), memory)
    assert (from_c["applied"], float(from_c["norm"])) == ("1 0", pytest.approx(norm))
    assert json.loads(so.load(programs / "half.pt").describe())["names"] == ['a "matrix" ', ""]


def test_c_with_rows_shared_memory_and_a_closure(from_c, programs):
    sums = so.load(programs / "sparse.pt", kernel="portable").get_state()["state.0.sum"]
    assert sums.tolist() == [[9, 16], [0, 0], [36, 64]]
    assert (from_c["overlapping"], from_c["bowl"]) == ("-0.5 -1 -0.5", "41 1.000 -2.000")


def test_c_gets_a_status_and_a_message_for_each_mistake(from_c):
    starts = {
        "row": "gradient 0 has index 3 in dimension 0, which has size 3",
        "rows": "gradient 0 has shape [3, 2], but must hold 2 rows",
        "unbound": "the parameters are still the file's own copy; call scriptoptim_bind or",
        "no closure": "LBFGS evaluates the loss itself",
        "closure": "the closure returned 7",
        "data": "cannot use gradient 0: its data is NULL",
        "stride": "cannot use gradient 0: it has a negative stride",
        "alignment": "cannot use gradient 0: its data is not aligned",
        "lanes": "cannot use gradient 0: ",
        "shape": "gradient 0 has shape [3], but the parameter has shape [2]",
        "array": "the array of gradients is NULL",
        "parameter": "parameter 0 is NULL",
        "handle": "the optimizer is NULL",
        "file": "cannot read missing.pt: No such file",
        "loop": "the schedules are more than 32 deep",
        "untouched": "1 2 1",
    }
    assert {label: from_c[label][: len(start)] for label, start in starts.items()} == starts


def test_it_has_the_licences_of_its_libraries(sdk):
    listing = (sdk / "licences" / "README.txt").read_text()
    assert all(f"\n{path.name}: " in listing for path in (sdk / "libtorch" / "lib").iterdir())
    assert {"scriptoptim", "torch", "gcc"} <= {path.name for path in (sdk / "licences").iterdir()}


def test_nothing_leads_back_to_where_it_was_built(sdk, programs, example):
    origins = (
        places.cache_dir().parent,
        places.TORCH,
        places.SOURCES,
        sys.prefix,
        sdk.parent / "built",
    )
    executables = programs / "by_name", programs / "from_c", example
    for path in (*executables, *sdk.glob("lib/**/*.*"), *sdk.glob("include/**/*.h")):
        assert not [place for place in origins if os.fsencode(place) in path.read_bytes()], path
    assert not [path for path in sdk.rglob("*") if path.is_symlink()]
    for program in executables:
        found = re.findall(r"(\S+) => (.+) \(", subprocess.check_output(["ldd", program], text=True))
        outside = {name.split(".")[0] for name, path in found if not path.startswith(str(sdk))}
        assert outside <= {"libc", "libm", "libdl", "librt", "libpthread", "libutil", "libstdc++", "libgcc_s"}
    sets = [path.stem.rpartition("-")[2] for path in sdk.glob("lib/kernels/*")]
    assert {sets.count(name) for name in cpu.INSTRUCTION_SETS} == {len(sets) // len(cpu.INSTRUCTION_SETS)}


def test_another_libtorch_is_refused_when_compiling(sdk, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "version.h").write_text("#define TORCH_VERSION_MAJOR 1\n")
    header = sdk / "include" / "scriptoptim" / "optimizer.h"
    command = [*toolchain.compiler(), "-std=c++20", "-E", "-o", os.devnull, header]
    own = flags(sdk, "scriptoptim", "--cflags")
    assert run([*command, *own], os.environ).returncode == 0
    assert (
        f"this scriptoptim is for libtorch {VERSION}"
        in run([*command, f"-I{tmp_path}", *own], os.environ).stderr
    )


def test_another_libtorch_is_refused_when_running(example, tmp_path):
    (tmp_path / "other.c").write_text(
        "unsigned long aoti_torch_abi_version(void) { return 0x026301ul << 40; }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "other.c", "-o", "other.so"], cwd=tmp_path, check=True)
    result = run([example], {"LD_PRELOAD": str(tmp_path / "other.so")})
    assert result.returncode == 1
    assert f"is for libtorch {VERSION}, but the program has loaded 2.99.1" in result.stderr


@pytest.mark.parametrize("same", [True, False])
def test_cmake_takes_the_applications_own_libtorch_of_that_version(sdk, tmp_path, same):
    """In place of torch's own package, which in a CUDA wheel asks for a CUDA toolkit."""
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(own C)
        set(Torch_VERSION {VERSION if same else "2.99.1"})
        add_library(torch SHARED IMPORTED)
        set_target_properties(torch PROPERTIES IMPORTED_LOCATION "{places.TORCH}/lib/libtorch_cpu.so"
          INTERFACE_INCLUDE_DIRECTORIES "{places.TORCH}/include")
        find_package(scriptoptim REQUIRED)
        add_executable(fit "{EXAMPLE}")
        target_link_libraries(fit PRIVATE scriptoptim::c)
    """)
    result = run(["cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={sdk}"], os.environ, cwd=tmp_path)
    if not same:
        assert f"is for libtorch {VERSION}, but the application has 2.99.1" in " ".join(result.stderr.split())
        return
    subprocess.run(["cmake", "--build", "build"], cwd=tmp_path, check=True)
    assert json.loads(lines(tmp_path / "build" / "fit")[1])["kernel"] == "native"
    assert f"{places.TORCH}/lib/libtorch_cpu.so" in subprocess.check_output(
        ["ldd", tmp_path / "build/fit"], text=True
    )


def test_an_sdk_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "mine").touch()
    assert _cli.main(["build", "--sdk", str(tmp_path)]) == 2
    assert "not an empty folder" in capsys.readouterr().err
