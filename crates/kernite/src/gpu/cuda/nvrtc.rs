//! Finding NVIDIA's run-time compiler, and compiling with it.

use std::env;
use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use super::api::{Handle, function_table};
use crate::error::{Result, ensure, error};

function_table!(Functions {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const Handle, *const Handle);
    nvrtcCompileProgram(Handle, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut u8);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut u8);
    nvrtcDestroyProgram(*mut Handle);
});

pub(in crate::gpu) struct Nvrtc {
    functions: Functions,
    /// NVRTC loads this by name, which finds it outside the library path only if it is loaded already.
    _builtins: Option<libloading::Library>,
}

pub(in crate::gpu) struct Compiled {
    pub cubin: Vec<u8>,
    /// Warnings, register spills among them.
    pub log: String,
}

impl Nvrtc {
    /// The newest NVRTC whose output a driver for CUDA `driver_major` can load.
    pub fn find(driver_major: usize) -> Result<Self> {
        let mut paths = (12..=driver_major).rev().flat_map(|major| {
            let name = if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") };
            let installed = folders().flat_map(|folder| matches(folder.join(&name))).collect::<Vec<_>>();
            [PathBuf::from(name)].into_iter().chain(installed)
        });
        let load = |path: PathBuf| {
            let functions = Functions::load(path.as_os_str()).ok()?;
            let builtins = matches(path.with_file_name("libnvrtc-builtins.so.*")).find(|_| path.is_absolute());
            // SAFETY: NVIDIA's libraries are safe to load.
            let _builtins = builtins.and_then(|builtins| unsafe { libloading::Library::new(builtins) }.ok());
            Some(Self { functions, _builtins })
        };
        paths.find_map(load).ok_or_else(|| {
            error!(
                DeviceUnavailable,
                "cuda: NVRTC (libnvrtc.so.{driver_major}) is missing; install the CUDA toolkit, or `pip install \
                 nvidia-cuda-nvrtc` in the active environment, or put its folder on LD_LIBRARY_PATH"
            )
        })
    }

    pub fn version(&self) -> (c_int, c_int) {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are valid.
        unsafe { (self.functions.nvrtcVersion)(&mut major, &mut minor) };
        (major, minor)
    }

    /// Compiles for an architecture such as `sm_90a`.
    pub fn compile(&self, name: &str, source: &str, architecture: &str) -> Result<Compiled> {
        let c_string = |text: &str| CString::new(text).map_err(|_| error!(Compilation, "{name} holds a NUL character"));
        let (file, source) = (c_string(name)?, c_string(source)?);
        let target = c_string(&format!("--gpu-architecture={architecture}"))?;
        let options = [&target, c"--std=c++17", c"--ptxas-options=-warn-spills", c"--diag-suppress=177,550"];
        let options = options.map(|option| option.as_ptr());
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

/// Patterns for where a toolkit, conda or pip puts NVRTC.
fn folders() -> impl Iterator<Item = PathBuf> {
    let roots = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let usual = ["/usr/local/cuda".into(), "/usr/local".into()].into_iter();
    let roots = roots.map(PathBuf::from).chain(usual).chain(dirs::home_dir().map(|home| home.join(".local")));
    roots.flat_map(|root| {
        let root = PathBuf::from(glob::Pattern::escape(&root.to_string_lossy()));
        ["lib64", "lib", "bin", "lib/python3*/*-packages/nvidia/*/lib"].map(|folder| root.join(folder))
    })
}

fn matches(pattern: PathBuf) -> impl Iterator<Item = PathBuf> {
    glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten()
}
