//! Telling the files that models come in apart, to say what to do with one that is in the wrong place.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Result, error};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    Safetensors,
    /// Or any text that is none of the others.
    Toml,
    Json,
    PyTorch,
    Onnx,
    /// With its name.
    Foreign(&'static str),
    LfsPointer,
    WebPage,
}

impl Format {
    /// Refuses a file that is plainly of another format. Any other fault is for its reader to find.
    pub fn expect(self, path: &Path) -> Result<()> {
        match Self::of_file(path) {
            Some(Self::Toml) if self == Self::Json => Ok(()),
            Some(found) if found != self => Err(error!(Model, "{}", found.advice())),
            _ => Ok(()),
        }
    }

    pub fn of_file(path: &Path) -> Option<Self> {
        let mut start = Vec::new();
        // A pipe can be read only once.
        if path.is_file() {
            _ = File::open(path).and_then(|file| file.take(256).read_to_end(&mut start));
        }
        Self::of(&start)
    }

    fn of(start: &[u8]) -> Option<Self> {
        let has = |word: &[u8]| start.windows(word.len()).any(|window| window == word);
        Some(match start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start) {
            // The length of the header, which may start with any bytes.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::Safetensors,
            [b'P', b'K', 3, 4, ..] if has(b".pkl") => Self::PyTorch,
            [b'P', b'K', 3, 4, ..] => Self::Foreign("a zip archive, such as NumPy's .npz or a Keras model"),
            [0x80, 2..=5, ..] => Self::PyTorch,
            // Its first field is the version of the format.
            [0x08, 1..=0x20, ..] => Self::Onnx,
            [0x89, b'H', b'D', b'F', ..] => Self::Foreign("an HDF5 file"),
            [b'G', b'G', b'U', b'F', ..] => Self::Foreign("a GGUF file"),
            text if text.starts_with(b"version https://git-lfs") => Self::LfsPointer,
            text if text.contains(&0) => return None,
            text => match text.trim_ascii_start().first()? {
                b'<' => Self::WebPage,
                b'{' => Self::Json,
                _ => Self::Toml,
            },
        })
    }

    fn advice(self) -> String {
        const CONVERT: &str = "safetensors.torch.save_file(state_dict, \"model.safetensors\")";
        match self {
            Self::Safetensors => "it is a safetensors file, which has weights but no layers; give --model the folder \
                that has it beside a model.toml or config.json, or train with --model NAME --weights FILE"
                .into(),
            Self::Toml => "it is text, not safetensors; a model file in TOML goes to --model".into(),
            Self::Json => "it is JSON; for a timm model, give --model the folder that has config.json".into(),
            Self::PyTorch => format!(
                "it is a PyTorch pickle (.pth, .pt or .bin); read it with torch.load, save it with {CONVERT}, and \
                 give that to --weights"
            ),
            Self::Onnx => format!(
                "it is an ONNX model, which predicts but does not train; save the original's weights with \
                 {CONVERT}, and give that to --weights"
            ),
            Self::Foreign(name) => format!("it is {name}; convert its weights to safetensors with PyTorch's names"),
            Self::LfsPointer => "it is a Git LFS pointer; `git lfs pull` fetches the file itself".into(),
            Self::WebPage => "it is a web page, such as a proxy or a login gives in place of a download".into(),
        }
    }
}
