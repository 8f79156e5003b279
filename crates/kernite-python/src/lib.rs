//! `kernite._kernite`, the compiled half of the Python package. `python/kernite` gives it its public form.

mod buffer;
mod dlpack;
mod error;
mod layer;
mod session;
mod tensor;

use pyo3::prelude::*;

/// Runs the `kernite` command, and says whether it succeeded.
#[cfg(feature = "cli")]
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> bool {
    py.detach(|| kernite_cli::run(arguments) == std::process::ExitCode::SUCCESS)
}

#[pymodule]
fn _kernite(module: &Bound<'_, PyModule>) -> PyResult<()> {
    #[cfg(feature = "cli")]
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    module.add_class::<layer::Layer>()?;
    module.add_class::<layer::Planner>()?;
    module.add_class::<session::Session>()?;
    module.add_class::<tensor::Tensor>()?;
    module.add_function(wrap_pyfunction!(session::open_device, module)?)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
