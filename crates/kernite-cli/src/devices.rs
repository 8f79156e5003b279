//! `kernite devices`.

use std::io::{self, Write};

use indicatif::HumanBytes;
use kernite::Device;

pub fn run() -> crate::Result {
    let (mut out, preferred) = (io::stdout(), Device::open("auto")?);
    for device in Device::list() {
        match device {
            Ok(device) => {
                let memory = device.memory().map(|bytes| format!(", {}", HumanBytes(bytes as u64))).unwrap_or_default();
                let mark = if device == preferred { " (auto)" } else { "" };
                writeln!(out, "{:<10}{}{memory}{mark}", device.name(), device.model())?;
                writeln!(out, "{:<10}{}", "", device.capabilities().join(", "))?;
            }
            Err(reason) => writeln!(out, "{:<10}{reason}", "missing")?,
        }
    }
    Ok(())
}
