//! The families of convolution algorithms.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, error};

/// A family of convolution algorithms. All are deterministic.
///
/// It prints as, and parses from, a name such as `fft-tiled`. cuDNN's constant names parse too.
///
/// ```
/// use kernite::Algorithm;
///
/// assert_eq!("CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT_TILING".parse::<Algorithm>()?.to_string(), "fft-tiled");
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// The plain sum of products. It takes every problem.
    ImplicitGemm,
    /// A Fourier transform of each whole image.
    Fft,
    /// Fourier transforms of tiles, in bounded workspace.
    FftTiled,
    /// Winograd's method, with the transforms and the product done block by block.
    Winograd,
    /// Winograd's method, with the transforms as passes of their own around a batched product.
    WinogradNonFused,
}

impl Algorithm {
    /// Every family.
    pub const ALL: &[Self] = &[Self::ImplicitGemm, Self::Fft, Self::FftTiled, Self::Winograd, Self::WinogradNonFused];

    fn name(self) -> &'static str {
        match self {
            Self::ImplicitGemm => "implicit-gemm",
            Self::Fft => "fft",
            Self::FftTiled => "fft-tiled",
            Self::Winograd => "winograd",
            Self::WinogradNonFused => "winograd-nonfused",
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        let name = name.strip_prefix("cudnn-convolution-").unwrap_or(&name);
        let passes = ["fwd-", "bwd-data-", "bwd-filter-"];
        let name = passes.iter().find_map(|pass| name.strip_prefix(pass)).unwrap_or(name);
        let name = match name {
            "algo-0" | "algo-1" | "algo-3" => "implicit-gemm",
            name => name.strip_prefix("algo-").unwrap_or(name),
        };
        let name = match name {
            "implicit-precomp-gemm" | "gemm" | "direct" => "implicit-gemm",
            "fft-tiling" => "fft-tiled",
            name => name,
        };
        Self::ALL.iter().copied().find(|algorithm| algorithm.name() == name).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|algorithm| algorithm.name()).collect();
            error!(InvalidArgument, "unknown algorithm {text:?}; expected {}", known.join(", "))
        })
    }
}
