"""How the native kernel is chosen, generated, compiled and kept."""

# ruff: noqa: E501  # expecttest writes the expected text.

import logging
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from reference import described

import scriptoptim as so
from scriptoptim._native import kernels, toolchain
from scriptoptim._native.fingerprint import fingerprint, update_graph
from scriptoptim._native.lowering import lower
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
    library = kernels.build_library()
    monkeypatch.setenv("SCRIPTOPTIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SCRIPTOPTIM_KERNEL", raising=False)
    toolchain.cache_dir().mkdir(parents=True)
    (toolchain.cache_dir() / library.name).symlink_to(library)
    kernels._tell_once.cache_clear()
    return toolchain.cache_dir()


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_name_does_not_depend_on_the_executor_s_setting(tmp_path):
    opt = so.Adam([torch.ones(3)], kernel="portable")
    so.save(opt, tmp_path / "opt.pt")
    with jit.optimized_execution(False):
        name = fingerprint(update_graph(jit.load(str(tmp_path / "opt.pt"))))
    assert name == fingerprint(update_graph(opt.module))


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


def test_a_damaged_kernel_is_not_loaded(tmp_path, monkeypatch, caplog):
    built = kernels.build_kernel(sgd(kernel="native").module)
    original = toolchain.cache_dir()
    monkeypatch.setenv("SCRIPTOPTIM_CACHE", str(tmp_path))
    damaged = toolchain.cache_dir() / built.relative_to(original)
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(b"")
    library = "libscriptoptim_native.so"
    (toolchain.cache_dir() / library).symlink_to(original / library)
    with pytest.raises(RuntimeError, match=r"cannot load the native kernel.*delete .* to rebuild it"):
        sgd(kernel="native")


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
    with pytest.raises(RuntimeError, match="Adafactor is not an elementwise rule"):
        so.Adafactor([torch.ones(3)])
    monkeypatch.setenv("SCRIPTOPTIM_KERNEL", "fast")
    with pytest.raises(ValueError, match="SCRIPTOPTIM_KERNEL is 'fast', but must be"):
        sgd()
    with pytest.raises(ValueError, match="kernel is 'fused', but must be"):
        so.load(path, kernel="fused")


def test_a_built_in_rule_with_no_native_kernel_is_quiet(empty_cache, caplog):
    assert so.Adafactor([torch.ones(3)]).kernel == "portable"
    assert not warnings_in(caplog)


def test_rules_are_named_by_their_mathematics():
    def name(kind):
        return fingerprint(update_graph(kind([torch.ones(1)], kernel="portable").module))

    assert name(so.Adam) == name(so.AdamW) != name(so.SGD)


def test_the_generated_kernel():
    assert_expected_inline(
        lower(update_graph(sgd(kernel="portable").module)),
        """\
#include "native/loop.h"

namespace scriptoptim::native {
namespace {
struct Rule {
  static constexpr int kStreams = 4;
  static constexpr int kCoefficients = 5;
  static constexpr const char* kOptions[] = {"momentum", "weight_decay", "dampening", "nesterov", "lr", nullptr};
  static constexpr const char* kScalars[] = {"moving", nullptr};
  static constexpr const char* kState[] = {"momentum_buffer", nullptr};

  static void prepare(const double* options, double step, double* scalars, Coefficients& out) {
    out.read = 1 << kParam | 1 << kGrad;
    const double s1 = options[0];
    const double s2 = options[1];
    const bool s3 = s2 != 0.0;
    if (s3) out.branches |= 1ULL << 0;
    if (s3) {
      const double s5 = options[1];
      out.value[0] = s5;
    } else {
    }
    const bool s7 = s1 != 0.0;
    if (s7) out.branches |= 1ULL << 1;
    if (s7) {
      out.read |= 1 << 3;
      out.value[1] = s1;
      out.written |= 1 << 3;
      const double s9 = options[2];
      const double s10 = scalars[0];
      const double s11 = s9 * s10;
      const double s12 = 1.0 - s11;
      out.value[2] = s12;
      out.written |= 1 << 3;
      scalars[0] = 1.0;
      const double s13 = options[3];
      const bool s14 = s13 != 0.0;
      if (s14) out.branches |= 1ULL << 2;
      if (s14) {
        out.value[3] = s1;
      } else {
      }
    } else {
    }
    const double s17 = options[4];
    const double s18 = -(s17);
    out.value[4] = s18;
    out.written |= 1 << 0;
  }

  template <class T, class V>
  static SCRIPTOPTIM_INLINE void update(
      const Lanes<T>& lanes, const V grad, const V* c, std::uint64_t branches, std::uint32_t read,
      std::uint32_t written) {
    V param = lanes.load(0);
    V state0 = read >> 3 & 1 ? lanes.load(3) : V(0);
    V v4(0);
    if (branches >> 0 & 1) {
      V v6 = at::vec::fmadd(param, c[0], grad);
      v4 = v6;
    } else {
      v4 = grad;
    }
    V v8(0);
    if (branches >> 1 & 1) {
      state0 = state0 * c[1];
      state0 = at::vec::fmadd(v4, c[2], state0);
      V v15(0);
      if (branches >> 2 & 1) {
        V v16 = at::vec::fmadd(state0, c[3], v4);
        v15 = v16;
      } else {
        v15 = state0;
      }
      v8 = v15;
    } else {
      v8 = v4;
    }
    param = at::vec::fmadd(v8, c[4], param);
    lanes.store(0, param);
    if (written >> 3 & 1) lanes.store(3, state0);
  }
};
}  // namespace
}  // namespace scriptoptim::native

const scriptoptim::native::Kernel* scriptoptim_kernel() {
  return scriptoptim::native::kernel_of<scriptoptim::native::Rule>();
}
""",
    )
