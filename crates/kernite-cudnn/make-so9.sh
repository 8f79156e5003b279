#!/usr/bin/env bash
# Usage: make-so9.sh [FOLDER [ARCHIVE]]
# Builds FOLDER/libcudnn.so.9 with cuDNN's soname and symbol version, and the link libcudnn.so that -lcudnn needs.
# rustc gives a cdylib a version script of its own, so this links libcudnn.a: ARCHIVE, or a release build of it.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
out=${1:-$root/target/cudnn}
mkdir -p "$out"

build() {
  cargo build --release --manifest-path "$root/crates/kernite-cudnn/Cargo.toml" --message-format json-render-diagnostics |
    grep -o '"[^"]*/libcudnn\.a"' | tr -d '"'
}
archive=${2:-$(build)}
"${CC:-cc}" -shared -s -o "$out/libcudnn.so.9" -Wl,--whole-archive "$archive" -Wl,--no-whole-archive \
  -Wl,-soname,libcudnn.so.9 -Wl,--version-script,"$root/crates/kernite-cudnn/so9.map" \
  -Wl,--gc-sections -Wl,-Bsymbolic -Wl,-z,nodelete -ldl -lm -lpthread
ln -sf libcudnn.so.9 "$out/libcudnn.so"
echo "$out/libcudnn.so.9"
