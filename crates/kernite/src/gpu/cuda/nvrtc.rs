//! Finding NVIDIA's run-time compiler, and compiling with it.

use std::env;
use std::ffi::{CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use super::api::{Handle, function_table};
use crate::error::{Result, ensure, error};

function_table!(Functions {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const Handle, *const Handle);
    nvrtcCompileProgram(Handle, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut u8);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut u8);
    nvrtcDestroyProgram(*mut Handle);
});

const OLDEST_MAJOR: usize = 12;

/// NVRTC 13 has no target before Turing.
const OLDEST_CARD_OF_13: usize = 75;

pub(in crate::gpu) struct Nvrtc {
    functions: Functions,
    pub version: (c_int, c_int),
    /// The compute capability to compile for, such as 90.
    pub target: usize,
    /// NVRTC loads this by name, which finds it outside the library path only if it is loaded already.
    _builtins: Option<libloading::Library>,
}

pub(in crate::gpu) struct Compiled {
    pub cubin: Vec<u8>,
    /// Warnings, register spills among them.
    pub log: String,
}

impl Nvrtc {
    /// The newest NVRTC that compiles for a card of capability `compute`, and whose output a driver for CUDA
    /// `driver_major` can load.
    pub fn find(driver_major: usize, compute: usize) -> Result<Self> {
        let mut unfit = Vec::new();
        let paths = (OLDEST_MAJOR..=driver_major).rev().flat_map(|major| {
            let name = if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") };
            let installed: Vec<_> = roots().flat_map(|root| installed(&root, &name)).collect();
            [PathBuf::from(name)].into_iter().chain(installed)
        });
        for (functions, path) in paths.filter_map(|path| Some((Functions::load(path.as_os_str()).ok()?, path))) {
            let (version @ (major, minor), supported) = functions.describe();
            let Some(target) = target_for(compute, &supported) else {
                unfit.push(format!("NVRTC {major}.{minor} cannot compile for sm_{compute}"));
                continue;
            };
            let builtins = path.with_file_name(match cfg!(windows) {
                true => format!("nvrtc-builtins64_{major}{minor}.dll"),
                false => format!("libnvrtc-builtins.so.{major}.{minor}"),
            });
            // SAFETY: NVIDIA's libraries are safe to load.
            let _builtins = unsafe { libloading::Library::new(builtins) }.ok();
            return Ok(Self { functions, version, target, _builtins });
        }
        let major = if compute < OLDEST_CARD_OF_13 { OLDEST_MAJOR } else { driver_major };
        let cause = unfit.into_iter().next().unwrap_or(format!("NVRTC {major} is missing"));
        let wheel =
            if major == 12 { "nvidia-cuda-nvrtc-cu12".into() } else { format!("\"nvidia-cuda-nvrtc=={major}.*\"") };
        Err(error!(
            DeviceUnavailable,
            "cuda: {cause}; run `pip install -U {wheel}` in the active environment, or install the CUDA {major} \
             toolkit, or put NVRTC's folder on {}",
            if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" }
        ))
    }

    /// Compiles for an architecture such as `sm_90a`.
    pub fn compile(&self, name: &str, source: &str, architecture: &str) -> Result<Compiled> {
        let c_string = |text: &str| CString::new(text).map_err(|_| error!(Compilation, "{name} holds a NUL character"));
        let (file, source) = (c_string(name)?, c_string(source)?);
        let target = c_string(&format!("--gpu-architecture={architecture}"))?;
        let options = [&target, c"--std=c++17", c"--ptxas-options=-warn-spills", c"--diag-suppress=177,550"];
        // Kernels need none of the runtime's declarations, and Kernite has a cache of its own.
        let quicker = [((12, 4), c"--minimal"), ((12, 9), c"--no-cache")].into_iter();
        let quicker = quicker.filter_map(|(since, option)| (self.version >= since).then_some(option));
        let options = Vec::from_iter(options.into_iter().chain(quicker).map(|option| option.as_ptr()));
        let (api, mut program) = (&self.functions, null_mut());
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asked for, and the program is
        // destroyed last.
        let (status, log, cubin) = unsafe {
            let status = (api.nvrtcCreateProgram)(&mut program, source.as_ptr(), file.as_ptr(), 0, null(), null());
            ensure!(Compilation: status == 0, "NVRTC could not take {name} (status {status})");
            let status = (api.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            let fetchers =
                [(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog), (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)];
            let [log, cubin] = fetchers.map(|(get_size, get)| {
                let mut size = 0;
                get_size(program, &mut size);
                let mut bytes = vec![0; size];
                if size > 0 {
                    get(program, bytes.as_mut_ptr());
                }
                bytes
            });
            (api.nvrtcDestroyProgram)(&mut program);
            (status, log, cubin)
        };
        let log = String::from_utf8_lossy(&log).trim_matches(['\0', '\n']).to_owned();
        ensure!(Compilation: status == 0, "{name} did not compile for {architecture}:\n{log}");
        Ok(Compiled { cubin, log })
    }
}

impl Functions {
    /// The version, and the compute capabilities that it compiles for.
    fn describe(&self) -> ((c_int, c_int), Vec<c_int>) {
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the pointers are to locals, and the list has the length that NVRTC asked for.
        unsafe {
            (self.nvrtcVersion)(&mut major, &mut minor);
            (self.nvrtcGetNumSupportedArchs)(&mut count);
            let mut supported = vec![0; count as usize];
            (self.nvrtcGetSupportedArchs)(supported.as_mut_ptr());
            ((major, minor), supported)
        }
    }
}

/// A card also runs what was compiled for an earlier one of its generation.
fn target_for(compute: usize, supported: &[c_int]) -> Option<usize> {
    supported
        .iter()
        .map(|&target| target as usize)
        .filter(|target| (compute / 10 * 10..=compute).contains(target))
        .max()
}

/// The toolkits and Python installations to look in, as patterns.
fn roots() -> impl Iterator<Item = PathBuf> {
    let literal = |path: PathBuf| PathBuf::from(glob::Pattern::escape(&path.to_string_lossy()));
    let named = move |name| env::var_os(name).map(|path| literal(path.into()));
    let usual = match cfg!(windows) {
        true => [("APPDATA", "Python/Python3*"), ("LOCALAPPDATA", "Programs/Python/Python3*")]
            .map(|(name, folder)| named(name).map(|root| root.join(folder))),
        false => ["/usr/local/cuda", "/usr/local"].map(|root| Some(root.into())),
    };
    let chosen = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].map(named);
    // A Python environment need not be activated. Its interpreter is a link, so only its name gives the place.
    let program = env::args_os().next().map(PathBuf::from);
    let beside = program.and_then(|program| Some(literal(program.parent()?.parent()?.into())));
    chosen
        .into_iter()
        .chain([beside])
        .chain(usual)
        .chain([dirs::home_dir().map(|home| literal(home.join(".local")))])
        .flatten()
}

/// Every library called `name` that a toolkit, conda or pip put under `root`.
fn installed(root: &Path, name: &str) -> Vec<PathBuf> {
    let unix = ["lib64", "lib", "lib/python3*/*-packages/nvidia/*/lib"];
    let windows = ["bin", "Library/bin", "Lib/site-packages/nvidia/*/bin", "site-packages/nvidia/*/bin"];
    // From CUDA 13 on, Windows has a folder for each processor.
    let windows = windows.into_iter().flat_map(|folder| [folder.into(), format!("{folder}/x*64")]);
    let patterns = unix.map(String::from).into_iter().chain(windows).map(|folder| root.join(folder).join(name));
    patterns.flat_map(|pattern| glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_folders_of_toolkits_pip_and_conda_are_searched_on_every_system() {
        for folder in [
            "lib64",
            "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib",
            "lib/python3.11/dist-packages/nvidia/cu13/lib",
            "bin/x64",
            "Library/bin",
            "Lib/site-packages/nvidia/cuda_nvrtc/bin",
            "Lib/site-packages/nvidia/cu13/bin/x86_64",
            "site-packages/nvidia/cuda_nvrtc/bin",
        ] {
            let root = tempfile::tempdir().unwrap();
            let library = root.path().join(folder).join("nvrtc");
            std::fs::create_dir_all(root.path().join(folder)).unwrap();
            std::fs::write(&library, "").unwrap();
            assert_eq!(installed(root.path(), "nvrtc"), [library]);
        }
    }

    #[test]
    fn a_card_takes_the_nearest_earlier_target_of_its_generation() {
        let targets = [70, 75, 87, 90, 100, 121].map(|compute| target_for(compute, &[75, 80, 86, 89, 90, 120]));
        assert_eq!(targets, [None, Some(75), Some(86), Some(90), None, Some(120)]);
    }
}
