//! Makes the `libcudnn.so.9` that a Linux wheel carries. Cargo cannot hand one crate's library to another as a file.

use std::env::{var, var_os};
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-env-changed=PYO3_BUILD_EXTENSION_MODULE");
    println!("cargo::rerun-if-env-changed=KERNITE_CUDNN_ARCHIVE");
    let system = var("CARGO_CFG_TARGET_OS").unwrap();
    if system == "macos" {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-undefined,dynamic_lookup");
    }
    // Only maturin sets this, so other builds of the workspace are spared the wait.
    if var_os("PYO3_BUILD_EXTENSION_MODULE").is_none() || system != "linux" {
        return;
    }
    println!("cargo::rerun-if-changed=../kernite/src");
    println!("cargo::rerun-if-changed=../kernite-cudnn");
    let out = var_os("OUT_DIR").unwrap();
    let mut script = Command::new("../kernite-cudnn/make-so9.sh");
    // The build that is running has locked its own folder.
    script.arg(&out).args(var_os("KERNITE_CUDNN_ARCHIVE")).env("CARGO_TARGET_DIR", Path::new(&out).join("target"));
    script.env("CARGO_BUILD_TARGET", var_os("TARGET").unwrap());
    assert!(script.status().expect("make-so9.sh needs bash").success(), "libcudnn.so.9 was not built");
}
