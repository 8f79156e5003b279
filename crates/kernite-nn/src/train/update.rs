//! Moving the weights: one optimiser launch for each group, at a rate that the device looks up.

use kernite::Device;
use kernite::op::OptimizerStep;

use super::gather::gather;
use crate::exec::{CachedPlans, Group, Parameters, Slot};
use crate::{Peers, Result, Settings, Weights};

/// The updates whose rates the host writes at once.
const WINDOW: usize = 1024;
/// A step's three values, padded so that the next group's are aligned.
const ENTRY: usize = 4;

/// How one group is updated.
struct Rule {
    group: usize,
    rate_factor: f64,
    step: OptimizerStep,
    state: Option<Slot>,
    /// What the step reads: the batch's gradient, or with deferred updates the sum over the examples that wait.
    gradient: Slot,
}

pub(super) struct Updater {
    device: Device,
    rules: Vec<Rule>,
    is_deferred: bool,
    per_epoch: usize,
    /// A row for each of the coming updates, with an entry for each rule.
    table: Slot,
    rows: Slot,
    /// The row of the next update.
    counter: Slot,
    current: Slot,
    /// The first update in the table, and the gradient's factor throughout it.
    window: Option<(usize, f64)>,
}

impl Updater {
    pub fn new(
        device: &Device,
        parameters: &Parameters,
        settings: &Settings,
        batches: usize,
        counter: Slot,
    ) -> Result<Self> {
        let (dtype, is_deferred, mut rules) =
            (settings.precision.dtype().accumulator(), settings.defers_updates(), Vec::new());
        for (group, Group { training, master, copy, gradient, .. }) in parameters.groups.iter().enumerate() {
            let Some(((optimizer, rate_factor), gradient)) = training.zip(gradient.clone()) else { continue };
            let gradient = if is_deferred { Slot::zeros(device, dtype, master.desc.sizes())? } else { gradient };
            let mut step = settings.rule(optimizer.unwrap_or(settings.optimizer)).step(&master.desc, &gradient.desc)?;
            if let Some(copy) = copy {
                step = step.with_copy(&copy.desc)?;
            }
            let state = step.state().map(|state| Slot::zeros(device, dtype, state.sizes())).transpose()?;
            rules.push(Rule { group, rate_factor, step, state, gradient });
        }
        Ok(Self {
            device: device.clone(),
            is_deferred,
            per_epoch: batches.div_ceil(settings.accumulate),
            table: Slot::zeros(device, dtype, &[WINDOW, rules.len() * ENTRY])?,
            rows: Slot::counting(device, WINDOW)?,
            counter,
            current: Slot::zeros(device, dtype, &[1, rules.len() * ENTRY])?,
            window: None,
            rules,
        })
    }

    /// Makes `update` the next, with `factor` on its gradient. Mostly the table has it already.
    pub fn prepare(&mut self, update: usize, factor: f64, settings: &Settings) -> Result<()> {
        if self.window.is_some_and(|(first, known)| update < first + WINDOW && known == factor) {
            return Ok(());
        }
        let row = |update: usize| {
            let rate = settings.rate_at(update, self.per_epoch);
            self.rules.iter().flat_map(move |rule| [rate * rule.rate_factor, (update + 1) as f64, factor, 0.0])
        };
        self.table.upload(&(update..update + WINDOW).flat_map(row).map(|value| value as f32).collect::<Vec<_>>())?;
        self.counter.store(&[0])?;
        self.window = Some((update, factor));
        Ok(())
    }

    pub fn forget_rates(&mut self) {
        self.window = None;
    }

    /// Queues adding the gradient of a batch, a mean over `examples`, to the sums.
    pub fn accumulate(&self, parameters: &Parameters, examples: usize) -> Result<()> {
        let gradients = parameters.groups.iter().filter_map(|group| group.gradient.as_ref());
        self.rules
            .iter()
            .zip(gradients)
            .try_for_each(|(rule, gradient)| rule.gradient.blend(gradient, examples as f64, 1.0))
    }

    pub fn sum_over(&self, peers: &dyn Peers) -> Result<()> {
        self.rules.iter().try_for_each(|rule| {
            let mut sums = rule.gradient.download()?;
            peers.sum(&mut sums)?;
            rule.gradient.upload(&sums)
        })
    }

    /// Queues an update.
    pub fn apply(&self, parameters: &Parameters) -> Result<()> {
        gather(&self.device, &self.table, &self.rows, Some(&self.counter), &self.current, 1.0)?;
        for (index, Rule { group, step, state, gradient, .. }) in self.rules.iter().enumerate() {
            let Group { master, copy, .. } = &parameters.groups[*group];
            let (mut state, mut copy) = (state.as_ref().map(Slot::write), copy.as_ref().map(Slot::write));
            self.device.cached_plan(step)?.run(
                self.current.part(index * ENTRY, &[3])?.read().view(),
                gradient.read().view(),
                master.write().view(),
                state.as_mut().map(|state| state.view()),
                copy.as_mut().map(|copy| copy.view()),
            )?;
        }
        self.clear_sums()
    }

    /// The rows of each rule's state, by parameter.
    pub fn moments(&self, parameters: &Parameters) -> Result<[Weights; 3]> {
        let mut moments = <[Weights; 3]>::default();
        self.for_each_row(parameters, |group, row, slot| group.export(slot, &mut moments[row]))?;
        Ok(moments)
    }

    /// Takes what [`moments`](Self::moments) gave, or starts afresh.
    pub fn restore(&mut self, parameters: &Parameters, moments: Option<&[Weights; 3]>) -> Result<()> {
        self.window = None;
        self.for_each_row(parameters, |group, row, slot| {
            moments.map_or_else(|| slot.clear(), |moments| group.import(&moments[row], slot))
        })?;
        self.clear_sums()
    }

    fn clear_sums(&self) -> Result<()> {
        self.rules.iter().filter(|_| self.is_deferred).try_for_each(|rule| rule.gradient.clear())
    }

    fn for_each_row(
        &self,
        parameters: &Parameters,
        mut visit: impl FnMut(&Group, usize, &Slot) -> Result<()>,
    ) -> Result<()> {
        for rule in &self.rules {
            let (Some(state), len) = (&rule.state, rule.gradient.desc.len()) else { continue };
            for row in 0..state.desc.len() / len {
                visit(&parameters.groups[rule.group], row, &state.part(row * len, &[len])?)?;
            }
        }
        Ok(())
    }
}
