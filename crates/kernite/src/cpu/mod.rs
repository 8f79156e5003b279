//! The CPU back end.

#![allow(unsafe_code)]

mod host;

use std::sync::Arc;

use crate::Result;
use crate::backend::{Backend, Conditions, Driver, Offer};
use crate::op::Problem;

struct Cpu {
    host: host::Host,
}

pub(crate) fn open(cap: Option<&str>) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Cpu { host: host::Host::new(cap, Vec::new()) }))
}

impl Backend for Cpu {
    fn driver(&self) -> &dyn Driver {
        &self.host
    }

    fn offers(&self, _problem: &Problem, _conditions: Conditions) -> Vec<Offer> {
        Vec::new()
    }
}
