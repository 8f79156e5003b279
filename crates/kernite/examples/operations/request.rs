//! What a script asks for.

use std::collections::HashMap;

use kernite::op::Operation;
use kernite::{AnyPlan, Device, Plan, PlanOptions, TensorDesc};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

#[derive(Deserialize, Serialize)]
pub struct Described {
    dtype: String,
    sizes: Vec<usize>,
    strides: Vec<usize>,
}

impl Described {
    pub fn of(desc: &TensorDesc) -> Self {
        Self { dtype: desc.dtype().to_string(), sizes: desc.sizes().into(), strides: desc.strides().into() }
    }
}

#[derive(Deserialize)]
pub struct Request {
    pub operation: String,
    tensors: HashMap<String, Described>,
    /// The operation's own, its run-time scalars by their names in the plan, and perhaps `engine`, `tune` and `pack`.
    settings: HashMap<String, serde_json::Value>,
}

impl Request {
    pub fn optional(&self, name: &str) -> Outcome<Option<TensorDesc>> {
        let Some(Described { dtype, sizes, strides }) = self.tensors.get(name) else { return Ok(None) };
        Ok(Some(TensorDesc::strided(dtype.parse()?, sizes, strides)?))
    }

    pub fn tensor(&self, name: &str) -> Outcome<TensorDesc> {
        Ok(self.optional(name)?.ok_or(format!("the tensor {name} is missing"))?)
    }

    /// One that is missing reads as null, which suits an `Option`.
    pub fn setting<T: DeserializeOwned>(&self, name: &str) -> Outcome<T> {
        let value = self.settings.get(name).cloned().unwrap_or_default();
        Ok(serde_json::from_value(value).map_err(|error| format!("the setting {name}: {error}"))?)
    }

    pub fn plan<O: Operation>(&self, device: &Device, operation: &O) -> Outcome<AnyPlan>
    where
        Plan<O>: Into<AnyPlan>,
    {
        let engine: Option<String> = self.setting("engine")?;
        let options = engine.map_or_else(PlanOptions::new, |engine| PlanOptions::new().engine(&engine));
        let tune = self.setting::<Option<bool>>("tune")? == Some(true);
        Ok(device.plan_with(operation, &options.tune(tune))?.into())
    }
}
