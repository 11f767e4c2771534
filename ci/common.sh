# Sourced by the scripts beside it. Leaves the shell in the repository's root.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# What ci/setup installs outside the system's packages.
tools=$PWD/build-tools
export PATH=$PATH:/usr/local/cuda/bin:$tools/cuda/bin:$tools/actionlint/bin

step() { printf '\n== %s\n' "$*"; }

die() {
  printf '%s: %s\n' "$0" "$*" >&2
  exit 2
}

# The preset for the GPU that this machine has.
best_preset() {
  if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
    echo cuda
  elif [[ -e /dev/kfd && (-n ${ROCM_PATH:-} || -d /opt/rocm) ]]; then
    echo hip
  else
    echo cpu
  fi
}

# Builds build/dist/*.whl from the objects in build/, whose settings stay as they were, and installs it in the
# environment of the Python checks. The tests stay configured, or Ninja would forget that they are built.
install_wheel() {
  [[ -f build/CMakeCache.txt ]] || build cpu attncheck-python
  step "Building the wheel"
  local status=0
  rm -rf build/dist build/.skbuild-info.json # a stale one would make scikit-build-core clear the settings
  cp build/CMakeCache.txt build/CMakeCache.before-wheel
  "$tools/python/bin/uv" build --quiet --wheel --no-build-isolation --python "$tools/checks/bin/python" \
    --config-setting build-dir=build --config-setting cmake.define.ATTNCHECK_TESTS=ON --out-dir build/dist || status=$?
  mv build/CMakeCache.before-wheel build/CMakeCache.txt
  cmake --log-level=WARNING build >/dev/null
  ((status == 0)) || die "the wheel did not build"
  "$tools/python/bin/uv" pip install --quiet --python "$tools/checks/bin/python" --no-deps --reinstall build/dist/*.whl
}

# build PRESET [TARGET...]
build() {
  local preset=$1 werror=OFF
  shift
  [[ ${CI:-} != true ]] || werror=ON
  step "Building the $preset preset"
  cmake --preset "$preset" --log-level=WARNING -DATTNCHECK_WERROR=$werror >/dev/null
  cmake --build --preset "$preset" --parallel "$(nproc)" --target "${@:-all}"
}
