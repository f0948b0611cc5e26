#!/usr/bin/env bash
# Installs the committed tree from a wheel, from the sdist and from git, each into a new environment
# outside the checkout, and generates with GPT-2 there.
#
#   PYTHON        builds the wheel and installs the sdist and the git URL
#   WHEEL_PYTHONS interpreters that each install that one wheel; by default PYTHON
#   CMAKE_ARGS    -DROPEWALK_CUDA=OFF saves three CUDA builds
set -euo pipefail

checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
python=$(command -v "${PYTHON:-python3}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH ROPEWALK_LIBRARY VIRTUAL_ENV
export PIP_DISABLE_PIP_VERSION_CHECK=1

# What transformers' greedy search gives.
prompt="The capital of France is"
expected_ids="[262, 3139, 286, 262, 4141, 2066]"

check() {
  local interpreter=$1 source=$2
  echo "== $("$interpreter" --version): $source"
  "$interpreter" -m venv env
  env/bin/pip install --quiet "ropewalk[models] @ $source"

  env/bin/python -c "import tvm; tvm.get_global_func('ropewalk.decode')"
  ROPEWALK_CACHE_DIR=$work/env/cache \
    env/bin/ropewalk generate openai-community/gpt2 "$prompt" --device cpu --max-new-tokens 6 --json |
    env/bin/python -c "
import json, sys
result = json.load(sys.stdin)
assert result['token_ids'] == $expected_ids, result
print(repr(result['text']))"

  local site
  site=$(env/bin/python -c "import sysconfig; print(sysconfig.get_path('platlib'))")
  test -f "$site/ropewalk/py.typed"
  cmake -S "$checkout/tests/install/consumer" -B env/consumer --log-level=WARNING \
    -DCMAKE_PREFIX_PATH="$site" -DTVM_FFI_DIR="$site/tvm_ffi" >/dev/null
  cmake --build env/consumer >/dev/null
  env/consumer/consumer
  rm -rf env
}

git clone --quiet "$checkout" source
"$python" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf source builder
du -h dist/*

for interpreter in ${WHEEL_PYTHONS:-$python}; do
  check "$interpreter" "file://$(echo "$work"/dist/ropewalk-*-py3-none-*.whl)"
done
check "$python" "file://$(echo "$work"/dist/ropewalk-*.tar.gz)"
check "$python" "git+file://localhost$checkout"  # older pips want a host in a named URL
echo "All installs work."
