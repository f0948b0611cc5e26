#!/usr/bin/env bash
# Installs the committed tree from a wheel, from the sdist and from git, each into a new environment
# outside the checkout, and generates with GPT-2 there. Then it installs the wheel beside each other
# release of tvm-ffi, without TVM, and beside TVM 0.26.
#
#   PYTHON        builds the wheel and installs the sdist and the git URL
#   WHEEL_PYTHONS interpreters that each install that one wheel; by default PYTHON
#   WHEEL         a wheel to try, such as `make wheel`'s; then nothing is built
#   CMAKE_ARGS    -DROPEWALK_CUDA=OFF saves three CUDA builds
set -euo pipefail

checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
python=$(command -v "${PYTHON:-python3}")
wheel=${WHEEL:+$(realpath "$WHEEL")}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH ROPEWALK_LIBRARY VIRTUAL_ENV
export PIP_DISABLE_PIP_VERSION_CHECK=1

# What transformers' greedy search gives.
prompt="The capital of France is"
expected_ids="[262, 3139, 286, 262, 4141, 2066]"

generate() {
  env/bin/python -c "import tvm; tvm.get_global_func('ropewalk.decode')"
  ROPEWALK_CACHE_DIR=$work/env/cache \
    env/bin/ropewalk generate openai-community/gpt2 "$prompt" --device cpu --max-new-tokens 6 --json |
    env/bin/python -c "
import json, sys
result = json.load(sys.stdin)
assert result['token_ids'] == $expected_ids, result
print(repr(result['text']))"
}

check() {
  local interpreter=$1 source=$2
  echo "== $("$interpreter" --version): $source"
  "$interpreter" -m venv env
  env/bin/pip install --quiet "ropewalk[models] @ $source"

  generate

  local site
  site=$(env/bin/python -c "import sysconfig; print(sysconfig.get_path('platlib'))")
  test -f "$site/ropewalk/py.typed"
  cmake -S "$checkout/tests/install/consumer" -B env/consumer --log-level=WARNING \
    -DCMAKE_PREFIX_PATH="$site" -DTVM_FFI_DIR="$site/tvm_ffi" >/dev/null
  cmake --build env/consumer >/dev/null
  env/consumer/consumer
  rm -rf env
}

# An environment that already pins what ropewalk would bring.
install_beside() {
  echo "== beside $*"
  "$python" -m venv env
  env/bin/pip install --quiet numpy "$@"
  env/bin/pip install --quiet --no-deps "$wheel"
  env/bin/python "$checkout/tests/install/plain_functions.py"
}

if [[ -z $wheel ]]; then
  git clone --quiet "$checkout" source
  "$python" -m venv builder
  builder/bin/pip install --quiet build
  builder/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
  rm -rf source builder
  du -h dist/*
  wheel=$(echo "$work"/dist/ropewalk-*-py3-none-*.whl)
  check "$python" "file://$(echo "$work"/dist/ropewalk-*.tar.gz)"
  check "$python" "git+file://localhost$checkout"  # older pips want a host in a named URL
fi

for interpreter in ${WHEEL_PYTHONS:-$python}; do
  check "$interpreter" "file://$wheel"
done

for release in 0.1.11 0.1.12 0.1.13.post3 0.1.15.post2 0.1.16; do
  install_beside "apache-tvm-ffi==$release"
  env/bin/ropewalk info | grep "^missing: *TVM"
  rm -rf env
done

install_beside apache-tvm==0.26.0 apache-tvm-ffi==0.1.13.post3 \
  huggingface_hub jinja2 safetensors "tokenizers<1"
generate
echo "All installs work."
