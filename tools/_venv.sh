# Sourced by the other tools. `enter_venv EXTRAS [PREFIX]` makes the checkout's virtual environment, installs
# the package with those extras in it, and puts it first on PATH. With PREFIX it is one that others do not share.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
newest_torch=2.16.0

enter_venv() {
  local torch=${TORCH_VERSION:-2.13.0}
  local venv=${SCRIPTOPTIM_VENV:-$root/.venv-${2:-}$torch}
  local stamp=$venv/.installed-$1
  if [[ -z ${SCRIPTOPTIM_VENV:-} ]] && ! cmp -s "$root/setup.cfg" "$stamp"; then
    echo "Installing torch $torch and scriptoptim[$1] in $venv" >&2
    [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check "torch==$torch" --editable "$root[$1]" >&2
    if [[ $1 == *test* || $1 == *bench* ]]; then
      # Only its optimizers are used, as references. It would bring torchvision, and that another torch.
      "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps timm==1.0.32 >&2
    fi
    cp "$root/setup.cfg" "$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
