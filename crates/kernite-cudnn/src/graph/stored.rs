//! A plan as JSON: its graph's descriptors, its engine's index and its workspace. Loading plans it again.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::attribute::Attribute::{self, *};
use super::attribute::Count;
use super::descriptor::{Descriptor, Value};
use super::kind::Kind;
use crate::status::{Result, failure, require};

const VERSION: u32 = 1;

/// What every version starts with.
#[derive(Deserialize)]
struct Header {
    kernite_plan: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Plan {
    kernite_plan: u32,
    engine: i64,
    workspace: i64,
    graph: Record,
}

/// A descriptor, by cuDNN's numbers for its type and attributes. A real is stored as the bits of an f64.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    kind: c_int,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    numbers: BTreeMap<c_int, Vec<i64>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    links: BTreeMap<c_int, Vec<Record>>,
}

impl Record {
    fn of(descriptor: &Descriptor) -> Self {
        let mut record = Self { kind: descriptor.kind.code(), ..Self::default() };
        for (attribute, value) in descriptor.values().filter(|(attribute, _)| attribute.entry().2 != Count::Answer) {
            match value {
                Value::Numbers(numbers) => _ = record.numbers.insert(attribute as c_int, numbers.clone()),
                Value::Links(links) => {
                    record.links.insert(attribute as c_int, links.iter().map(|link| Self::of(link)).collect());
                }
                Value::Text(_) | Value::Device(_) => {}
            }
        }
        record
    }

    /// Passes the checks that a caller's own descriptor would.
    fn descriptor(self, finalise: Finalise) -> Result<Descriptor> {
        let mut descriptor = Descriptor::new(Kind::new(self.kind)?);
        for (code, numbers) in self.numbers {
            descriptor.set(Attribute::of(descriptor.kind, code)?, Value::Numbers(numbers))?;
        }
        for (code, records) in self.links {
            let attribute = Attribute::of(descriptor.kind, code)?;
            let links = records.into_iter().map(|record| finalise(record.descriptor(finalise)?));
            descriptor.set(attribute, Value::Links(links.collect::<Result<_>>()?))?;
        }
        Ok(descriptor)
    }
}

type Finalise = fn(Descriptor) -> Result<Arc<Descriptor>>;

/// The text of a finalised plan.
pub fn text(plan: &Descriptor) -> Result<Vec<u8>> {
    let engine = plan.link(EXECUTION_PLAN_ENGINE_CONFIG)?.link(ENGINECFG_ENGINE)?;
    let stored = Plan {
        kernite_plan: VERSION,
        engine: engine.number(ENGINE_GLOBAL_INDEX).unwrap_or(0),
        workspace: plan.number(EXECUTION_PLAN_WORKSPACE_SIZE).unwrap_or(0),
        graph: Record::of(engine.link(ENGINE_OPERATION_GRAPH)?),
    };
    serde_json::to_vec(&stored).map_err(|error| failure!(INTERNAL_ERROR, "cannot write the plan: {error}"))
}

/// A graph as a stored plan would hold it, for the log.
pub struct Listing<'a>(pub &'a Descriptor);

impl fmt::Display for Listing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(&Record::of(self.0)).map_err(|_| fmt::Error)?)
    }
}

pub struct Loaded {
    /// It has no handle, and is not finalised.
    pub graph: Descriptor,
    pub engine: i64,
    pub workspace: usize,
}

pub fn load(text: &[u8], finalise: Finalise) -> Result<Loaded> {
    // A C caller may count the string's end.
    let text = text.split(|&byte| byte == 0).next().unwrap_or(text);
    let Header { kernite_plan: version } = serde_json::from_slice(text).map_err(|error| {
        failure!(BAD_PARAM, "the stored plan is not Kernite's, so clear any cache that another library filled: {error}")
    })?;
    require!(NOT_SUPPORTED: version == VERSION, "the stored plan is of version {version}; expected {VERSION}");
    let Plan { engine, workspace, graph, .. } =
        serde_json::from_slice(text).map_err(|error| failure!(BAD_PARAM, "the stored plan is damaged: {error}"))?;
    require!(workspace >= 0 && graph.kind == Kind::Graph.code(), "the stored plan is damaged: no graph or workspace");
    Ok(Loaded { graph: graph.descriptor(finalise)?, engine, workspace: workspace as usize })
}
