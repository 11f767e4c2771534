# Sourced by the scripts beside it. Leaves the shell in the repository's root.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# What ci/setup installs outside the system's packages.
tools=$PWD/build-tools
export PATH=$PATH:/usr/local/cuda/bin:$tools/cuda/bin:$tools/actionlint/bin

step() { printf '== %s\n' "$*"; }

die() {
  printf '%s: %s\n' "$0" "$*" >&2
  exit 2
}

minutes() { printf '%d min %d s' $(($1 / 60)) $(($1 % 60)); }

# Prints the part of a failed step's log that says why: from the first error of Ninja or CMake, or else the end.
show_failure() {
  local errors
  errors=$(awk '/^FAILED: /     {found = 1; print; getline; next} # and then comes the whole command
                /^CMake Error/  {found = 1}
                found && !/^\[[0-9]+\/[0-9]+\] / && shown++ < 40' "$1")
  printf '%s\nThe whole log is %s\n' "${errors:-$(tail -n 20 "$1")}" "$1" >&2
}

# quietly COMMAND...: shows the command's output only if it fails. sudo asks on the terminal, so its prompt is seen.
quietly() {
  local log status=0
  log=$(mktemp -t attncheck-XXXXXX.log)
  "$@" >"$log" 2>&1 || status=$?
  if ((status == 0)); then rm "$log"; else show_failure "$log"; fi
  return $status
}

# Turns Ninja's output into one line that updates on a terminal, or else into a line for each quarter of the work.
show_progress() {
  local line made total quarters=0 start=$SECONDS
  while IFS= read -r line; do
    [[ $line =~ ^\[([0-9]+)/([0-9]+)\] ]] || continue
    made=${BASH_REMATCH[1]} total=${BASH_REMATCH[2]}
    line="$made of $total steps, after $(minutes $((SECONDS - start)))"
    if [[ -t 1 ]]; then
      printf '\r\e[K%s' "$line"
    elif ((total >= 20 && 4 * made / total > quarters)); then
      quarters=$((4 * made / total))
      echo "$line"
    fi
  done
  [[ ! -t 1 ]] || printf '\r\e[K'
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

# build PRESET [TARGET...]: the output of CMake and the compiler goes to build/PRESET.log.
build() {
  local preset=$1 log=$PWD/build/$1.log werror=OFF status=0
  shift
  [[ ${CI:-} != true ]] || werror=ON
  step "Building the $preset preset"
  mkdir -p build
  {
    cmake --preset "$preset" -DATTNCHECK_WERROR=$werror &&
      NINJA_STATUS='[%f/%t] ' cmake --build --preset "$preset" --parallel "$(nproc)" --target "${@:-all}"
  } 2>&1 | tee "$log" | show_progress || status=$?
  ((status == 0)) || show_failure "$log"
  return $status
}
