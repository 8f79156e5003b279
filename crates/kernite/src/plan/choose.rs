//! Ranking a device's engines by the cost model, within what the caller allows.

use std::time::Duration;

use super::Choice;
use super::repeat::repeated;
use crate::backend::{OPERAND_ALIGNMENT, Offer, Proposal};
use crate::error::{Error, Result, error};
use crate::op::Operation;
use crate::op::spec::Spec;
use crate::{Algorithm, Device};

/// How [`Device::plan_with`] chooses an engine.
///
/// ```
/// use kernite::{Algorithm, DType, Device, PlanOptions, TensorDesc, op::Conv};
///
/// let (x, w) = (TensorDesc::new(DType::F32, &[1, 8, 16, 16])?, TensorDesc::new(DType::F32, &[8, 8, 1, 1])?);
/// let pointwise = Conv::new().forward(&x, &w)?;
/// let refusal = Device::open("cpu")?.plan_with(&pointwise, &PlanOptions::new().algorithm(Algorithm::Winograd));
/// assert_eq!(refusal.unwrap_err().kind(), kernite::ErrorKind::Unsupported);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct PlanOptions {
    algorithm: Option<Algorithm>,
    engine: Option<String>,
    workspace_limit: Option<usize>,
    pub(super) packed_filter: bool,
    pub(super) tune: bool,
}

impl PlanOptions {
    /// The cost model's first choice among all engines.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes an engine of this family, or fails and says why none fits. It has no effect on other operations than
    /// convolution.
    ///
    /// Winograd and FFT spread a NaN or a huge value over a tile; [`Algorithm::ImplicitGemm`] excludes them. It also
    /// stands in on a GPU for operands that start off a 16-byte boundary, where the family has no engine for those.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// Takes the engine of this name, as [`Device::candidates`] gives it.
    pub fn engine(self, name: &str) -> Self {
        Self { engine: Some(name.into()), ..self }
    }

    /// Leaves out engines that need more bytes of workspace than this.
    pub fn workspace_limit(self, bytes: usize) -> Self {
        Self { workspace_limit: Some(bytes), ..self }
    }

    /// Leaves the cost of packing the filter out of the choice, since the caller will `pack` it once.
    pub fn packed_filter(self, packed_filter: bool) -> Self {
        Self { packed_filter, ..self }
    }

    /// Times the likely engines and takes the fastest. The winner is remembered in the disk cache.
    ///
    /// Timings vary, so two machines may then differ in the last bits of their results.
    pub fn tune(self, tune: bool) -> Self {
        Self { tune, ..self }
    }

    pub(super) fn limit(&self) -> Option<usize> {
        self.workspace_limit
    }

    fn admits(&self, offer: &Offer) -> bool {
        self.engine.as_ref().is_none_or(|engine| *engine == offer.engine)
            && self.algorithm.zip(offer.algorithm).is_none_or(|(wanted, offered)| wanted == offered)
    }

    pub(super) fn seconds(&self, proposal: &Proposal) -> f64 {
        proposal.seconds + if self.packed_filter { 0.0 } else { proposal.pack_seconds }
    }
}

/// One engine's answer to an operation.
#[derive(Clone, Debug)]
pub struct Candidate {
    engine: String,
    algorithm: Option<Algorithm>,
    outcome: Result<(Duration, usize), String>,
}

impl Candidate {
    /// The name that [`PlanOptions::engine`] takes.
    pub fn engine(&self) -> &str {
        &self.engine
    }

    /// The family, for a convolution.
    pub fn algorithm(&self) -> Option<Algorithm> {
        self.algorithm
    }

    /// Why the engine does not take the operation, if it does not.
    pub fn refusal(&self) -> Option<&str> {
        self.outcome.as_ref().err().map(String::as_str)
    }

    /// The cost model's estimate of a run, unless the engine refuses.
    pub fn estimate(&self) -> Option<Duration> {
        self.outcome.as_ref().ok().map(|&(estimate, _)| estimate)
    }

    /// The bytes of workspace that it needs, unless the engine refuses.
    pub fn workspace_size(&self) -> Option<usize> {
        self.outcome.as_ref().ok().map(|&(_, bytes)| bytes)
    }
}

impl Device {
    /// The engines that `options` admits, best first by the cost model, and then those that refuse.
    ///
    /// An operation with an empty operand needs no engine, and has none.
    pub fn candidates(&self, operation: &impl Operation, options: &PlanOptions) -> Vec<Candidate> {
        candidates(self, operation.spec(), options)
    }
}

fn candidates(device: &Device, spec: &Spec, options: &PlanOptions) -> Vec<Candidate> {
    let offers = if spec.has_empty_operand() { Vec::new() } else { ranked(device, spec, options, true) };
    let summary = |proposal: Proposal| {
        let estimate = Duration::try_from_secs_f64(options.seconds(&proposal)).unwrap_or(Duration::MAX);
        (estimate, proposal.reported_workspace())
    };
    let candidate =
        |Offer { engine, algorithm, outcome }| Candidate { engine, algorithm, outcome: outcome.map(summary) };
    offers.into_iter().map(candidate).collect()
}

/// A line for each engine, with its estimate or its reason for declining.
pub(super) fn account(device: &Device, spec: &Spec) -> String {
    let line = |Candidate { engine, outcome, .. }| match outcome {
        Ok((estimate, _)) => format!("\n    {engine} is estimated at {estimate:.1?}"),
        Err(reason) => format!("\n    {engine} declines: {reason}"),
    };
    candidates(device, spec, &PlanOptions::new()).into_iter().map(line).collect()
}

fn ranked(device: &Device, spec: &Spec, options: &PlanOptions, aligned: bool) -> Vec<Offer> {
    let repeats = spec.parameters().repeats(spec);
    let mut steps = repeats.iter().flat_map(|repeat| &repeat.steps);
    let aligned = aligned && steps.all(|(_, bytes)| bytes.is_multiple_of(OPERAND_ALIGNMENT));
    let offers = device.backend().offers(&spec.problem(), options.conditions(spec, aligned));
    let whole = |offer: Offer| Offer { outcome: offer.outcome.map(|once| repeated(once, spec, &repeats)), ..offer };
    let mut offers: Vec<_> = offers.into_iter().filter(|offer| options.admits(offer)).map(whole).collect();
    for offer in &mut offers {
        let needed = offer.outcome.as_ref().map_or(0, Proposal::reported_workspace);
        if let Some(limit) = options.workspace_limit.filter(|&limit| needed > limit) {
            offer.outcome = Err(format!("needs {needed} bytes of workspace; the limit is {limit}"));
        }
    }
    let seconds = |offer: &Offer| offer.outcome.as_ref().map_or(f64::INFINITY, |proposal| options.seconds(proposal));
    offers.sort_by(|a, b| seconds(a).total_cmp(&seconds(b)));
    offers
}

/// The engines that take the operation, best first. There is at least one.
pub(super) fn willing(device: &Device, spec: &Spec, options: &PlanOptions, aligned: bool) -> Result<Vec<Choice>> {
    let (mut choices, mut reasons) = (Vec::new(), Vec::new());
    for Offer { engine, algorithm, outcome } in ranked(device, spec, options, aligned) {
        match outcome {
            Ok(proposal) => choices.push(Choice { engine, algorithm, proposal }),
            Err(reason) => reasons.push(format!("{engine} {reason}")),
        }
    }
    if choices.is_empty() { Err(refusal(device, spec, options, &reasons)) } else { Ok(choices) }
}

pub(super) fn cheapest(device: &Device, spec: &Spec, options: &PlanOptions, aligned: bool) -> Result<Choice> {
    willing(device, spec, options, aligned).map(|mut choices| choices.swap_remove(0))
}

/// The engine for operands that the chosen one cannot take. A forced family stays forced, if it has such an engine.
pub(super) fn unaligned(
    device: &Device,
    spec: &Spec,
    options: &PlanOptions,
    chosen: Option<Algorithm>,
) -> Result<Choice> {
    let within =
        |algorithm| cheapest(device, spec, &PlanOptions { algorithm, engine: None, tune: false, ..*options }, false);
    within(if options.engine.is_some() { chosen } else { options.algorithm })
        .or_else(|_| within(Some(Algorithm::ImplicitGemm)))
}

fn refusal(device: &Device, spec: &Spec, options: &PlanOptions, reasons: &[String]) -> Error {
    let wanted = match (&options.engine, options.algorithm) {
        (Some(engine), _) => format!("engine named {engine}"),
        (None, Some(algorithm)) => format!("{algorithm} engine"),
        (None, None) => "engine".into(),
    };
    let because = if reasons.is_empty() { String::new() } else { format!(": {}", reasons.join("; ")) };
    error!(Unsupported, "{} has no {wanted} for this {}{because}", device.name(), spec.name)
}
