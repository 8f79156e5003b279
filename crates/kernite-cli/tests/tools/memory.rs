//! Inputs that the machine could hold, but a process with a limit of 2 GB cannot.

use std::fs;
use std::process::Command;

#[test]
fn what_passes_a_memory_limit_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    for name in ["idx", "photos/a", "photos/b"] {
        fs::create_dir_all(path(name)).unwrap();
    }
    fs::write(path("idx/train-images-idx3-ubyte"), [0x803, 1_500_000, 28, 28].map(u32::to_be_bytes).concat()).unwrap();
    fs::File::create(path("large.safetensors")).unwrap().set_len(1_200_000_000).unwrap();
    // The start of a PNG of 9,999 x 9,999 pixels in 16-bit RGBA.
    let header = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR\0\0\x27\x0f\0\0\x27\x0f\x10\x06\0\0\0\xce\xfb\xd4\x4f\0\0\0\0IDAT";
    fs::write(path("photos/a/large.png"), header).unwrap();

    for (line, words) in [
        ("simulate --model field --cells 20000000", "but cpu has 2.0"),
        ("simulate --model cuba --cells 2000000", "but cpu has 2.0"),
        ("bench n=200 c=512 k=512 size=56 window=3", "2048000000"),
        ("train --data idx", "no room to read the 1176000000 values"),
        ("train --weights large.safetensors", "no room to read the 1200000000 bytes"),
        ("train --data photos", "no room to decode its 9999 x 9999 pixels"),
    ] {
        let script = format!(r#"ulimit -v 2000000; exec "$0" {line} --device cpu"#);
        let arguments = ["-c", &script, env!("CARGO_BIN_EXE_kernite")];
        let output = Command::new("sh").args(arguments).current_dir(&folder).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && message.contains(words), "{line}: {message}");
    }
}
