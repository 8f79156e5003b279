#!/usr/bin/env bash
# Usage: make-so9.sh [FOLDER]
# Builds FOLDER/libcudnn.so.9 with cuDNN's soname and symbol version, and the link libcudnn.so that -lcudnn needs.
# rustc gives a cdylib a version script of its own, so this links the static library instead.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
out=${1:-$root/target/cudnn}
mkdir -p "$out"

archive=$(cargo rustc --release --manifest-path "$root/crates/kernite-cudnn/Cargo.toml" --crate-type staticlib \
  --message-format json-render-diagnostics | grep -o '"[^"]*/libcudnn\.a"' | tr -d '"')
"${CC:-cc}" -shared -s -o "$out/libcudnn.so.9" -Wl,--whole-archive "$archive" -Wl,--no-whole-archive \
  -Wl,-soname,libcudnn.so.9 -Wl,--version-script,"$root/crates/kernite-cudnn/so9.map" \
  -Wl,--gc-sections -Wl,-Bsymbolic -Wl,-z,nodelete -ldl -lm -lpthread
ln -sf libcudnn.so.9 "$out/libcudnn.so"
echo "$out/libcudnn.so.9"
