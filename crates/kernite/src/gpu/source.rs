//! The whole source text of a launch: its macros, the dialect, its headers, and its kernel with a parameter list.

use std::fmt::Write;

use super::capabilities::Level;
use super::launch::{Argument, KernelLaunch};
use crate::DType;

const DIALECT: &str = include_str!("kernels/dialect.h");

/// Where a kernel's text has this, the signature goes.
pub(super) const ENTRY: &str = "KERNEL {";

pub(super) fn kernel_name(launch: &KernelLaunch) -> String {
    format!("kernite_{}", launch.name)
}

pub(super) fn assemble(launch: &KernelLaunch, level: Level) -> String {
    let mut macros = vec![
        ("THREADS".into(), launch.threads.to_string()),
        ("REAL_TYPE".into(), launch.real.to_string()),
        ("REAL_IS_F64".into(), u8::from(launch.real == DType::F64).to_string()),
        ("REAL_IS_INTEGER".into(), u8::from(!launch.real.is_float()).to_string()),
        ("WIDE_INDEX".into(), u8::from(launch.is_wide).to_string()),
    ];
    macros.extend(launch.defines.iter().cloned());
    let (mut parameters, mut prologue) = (Vec::new(), String::new());
    for (name, argument) in &launch.arguments {
        match argument {
            Argument::Pointer { dtype, is_output, .. } => {
                macros.push((format!("{name}_t").into(), dtype.to_string()));
                let pointer = format!("GLOBAL {}{dtype}*", if *is_output { "" } else { "const " });
                if level == Level::OpenCl {
                    parameters.push(format!("GLOBAL char* {name}_buffer, u64 {name}_first_byte"));
                    let _ = write!(prologue, " {pointer} {name} = ({pointer})({name}_buffer + {name}_first_byte);");
                } else {
                    parameters.push(format!("{pointer} {name}"));
                }
            }
            Argument::Divisor(_) => {
                parameters.push(format!("index_t {name}_value, u32 {name}_multiplier, u32 {name}_shift"));
                let _ = write!(prologue, " const Divisor {name} = {{{name}_value, {name}_multiplier, {name}_shift}};");
            }
            Argument::Index(_) | Argument::Turn => parameters.push(format!("const index_t {name}")),
            Argument::Bits(_) => parameters.push(format!("const u64 {name}")),
            Argument::Scalar(_) => parameters.push(format!("const real {name}")),
            Argument::Zero => {
                let _ = write!(prologue, " const real {name} = 0;");
            }
            Argument::TensorMap(..) => parameters.push(format!("const __grid_constant__ TensorMap {name}")),
        }
    }
    let signature = format!(
        "{} {}({}) {{ BEGIN_KERNEL;{prologue}",
        qualifiers(launch, level),
        kernel_name(launch),
        parameters.join(", ")
    );

    let mut source = String::new();
    for (name, value) in macros {
        let _ = writeln!(source, "#define {name} {value}");
    }
    source.push_str(DIALECT);
    if let Some((kernel, headers)) = launch.texts.split_last() {
        source.extend(headers.iter().flat_map(|header| [header, "\n"]));
        // The compiler's messages then count lines as the kernel's own file does.
        let _ = writeln!(source, "#line 1\n{}", kernel.replace(ENTRY, &signature));
    }
    source
}

fn qualifiers(launch: &KernelLaunch, level: Level) -> String {
    if level == Level::OpenCl {
        return "__kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void".into();
    }
    let resident = if launch.resident_blocks > 0 { format!(", {}", launch.resident_blocks) } else { String::new() };
    format!("extern \"C\" __global__ void __launch_bounds__(THREADS{resident})")
}
