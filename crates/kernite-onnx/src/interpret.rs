//! Running a graph: a program for each run of nodes that has one, and the host for the nodes between.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::array::Value;
use crate::control;
use crate::error::{Result, ensure, error};
use crate::graph::{self, Graph, Model, Node, ValueId};
use crate::program::{Held, Keep, Run, Timing, Weights};
use crate::runtime::{Runtime, locked};
use crate::specialise::{self, Segment, Source, Specialiser};
use crate::uses::Uses;

/// The most programs that are kept for one place in a graph.
const KEPT_SEGMENTS: usize = 32;

pub(crate) struct Interpreter {
    pub model: Model,
    pub runtime: Runtime,
    uses: Uses,
    /// By the address of their first node, with the one that was used last in front.
    segments: Mutex<FxHashMap<usize, Vec<Arc<Segment>>>>,
    /// Held while a segment is made, so that threads do not upload the same weights.
    weights: Mutex<Weights>,
    idle: Mutex<Vec<Run>>,
}

/// The live values of one graph, within those of the graphs around it.
struct Scope<'a> {
    values: FxHashMap<ValueId, Held>,
    outer: Option<&'a Scope<'a>>,
}

impl Scope<'_> {
    fn get(&self, value: ValueId) -> Option<&Held> {
        self.values.get(&value).or_else(|| self.outer?.get(value))
    }
}

impl Interpreter {
    pub fn new(model: Model, runtime: Runtime) -> Self {
        let (segments, weights, idle) = Default::default();
        Self { uses: Uses::of(&model), model, runtime, segments, weights, idle }
    }

    /// Lends `work` a stream and an arena of its own.
    pub fn with_run<T>(&self, work: impl FnOnce(&mut Run) -> Result<T>) -> Result<T> {
        let idle = locked(&self.idle).pop();
        let mut run = idle.map_or_else(|| Run::new(&self.runtime.device), Ok)?;
        let outcome = work(&mut run);
        run.timings = None;
        locked(&self.idle).push(run);
        outcome
    }

    /// The model's outputs. Any of them may be on the host or the device, but is best left where `to_host` says.
    pub fn run(&self, run: &mut Run, inputs: Vec<Held>, to_host: bool) -> Result<Vec<Held>> {
        self.run_graph(run, &self.model.graph, inputs, None, if to_host { Keep::Nothing } else { Keep::Everything })
    }

    fn run_graph(
        &self,
        run: &mut Run,
        graph: &Graph,
        inputs: Vec<Held>,
        outer: Option<&Scope<'_>>,
        keep: Keep,
    ) -> Result<Vec<Held>> {
        ensure!(
            inputs.len() == graph.inputs.len(),
            "a graph takes {} inputs, not {}",
            graph.inputs.len(),
            inputs.len()
        );
        let (mut scope, mut place) = (Scope { values: graph.inputs.iter().copied().zip(inputs).collect(), outer }, 0);
        while let Some(node) = graph.nodes.get(place) {
            let segment = self.segment(graph, place, &scope)?;
            let outputs = match segment.end {
                end if end == place => self.on_host(run, node, &scope).map_err(|fault| fault.within(node))?,
                end => {
                    self.execute(run, &segment, &scope, if end == graph.nodes.len() { keep } else { Keep::Large })?
                }
            };
            place = segment.end.max(place + 1);
            scope.values.extend(outputs);
            scope.values.retain(|&value, _| self.uses.is_read_from(value, place));
        }
        graph.outputs.iter().map(|&value| self.held(value, &scope)).collect()
    }

    fn held(&self, value: ValueId, scope: &Scope<'_>) -> Result<Held> {
        if let Some(held) = scope.get(value) {
            return Ok(held.clone());
        }
        self.runtime.files.check_unchanged()?;
        self.model.constants.get(&value).cloned().map(Held::from).ok_or_else(|| error!("an input has no value"))
    }

    fn segment(&self, graph: &Graph, place: usize, scope: &Scope<'_>) -> Result<Arc<Segment>> {
        let key = std::ptr::from_ref(&graph.nodes[place]).addr();
        let fits = |segment: &Arc<Segment>| {
            segment.guards.iter().all(|(value, guard)| scope.get(*value).is_some_and(|held| guard.admits(held)))
        };
        let find = || {
            let mut segments = locked(&self.segments);
            let kept = segments.get_mut(&key)?;
            let found = kept.iter().position(fits)?;
            kept[..=found].rotate_right(1);
            Some(kept[0].clone())
        };
        if let Some(segment) = find() {
            return Ok(segment);
        }
        let mut weights = locked(&self.weights);
        if let Some(segment) = find() {
            return Ok(segment);
        }
        self.runtime.files.check_unchanged()?;
        let around = |value| scope.get(value);
        let specialiser = Specialiser::new(&self.runtime, &self.model, &self.uses, &around);
        let segment = Arc::new(specialiser.segment(graph, place, &mut weights)?);
        let mut segments = locked(&self.segments);
        let kept = segments.entry(key).or_default();
        kept.truncate(KEPT_SEGMENTS - 1);
        kept.insert(0, segment.clone());
        Ok(segment)
    }

    fn execute(&self, run: &mut Run, segment: &Segment, scope: &Scope<'_>, keep: Keep) -> Result<Vec<(ValueId, Held)>> {
        // The guards have found each of them.
        let inputs = Vec::from_iter(segment.inputs.iter().filter_map(|&value| scope.get(value)));
        let exports = run.execute(&self.runtime, &segment.program, &inputs, keep)?;
        let held = |source: &Source| match source {
            Source::Known(array) => array.clone().into(),
            Source::Input(number) => inputs[*number].clone(),
            Source::Export(number) => exports[*number].clone(),
        };
        for (source, bound, label) in &segment.checks {
            let indices = held(source).into_value(run.stream())?.array()?.ints()?;
            let mut places = indices.into_iter().map(|index| graph::place(index, *bound));
            places.try_for_each(|place| place.map(drop).map_err(|fault| fault.within(label)))?;
        }
        Ok(segment.outputs.iter().map(|(value, source)| (*value, held(source))).collect())
    }

    fn on_host(&self, run: &mut Run, node: &Node, scope: &Scope<'_>) -> Result<Vec<(ValueId, Held)>> {
        let input = |value| self.held(value, scope)?.into_value(run.stream());
        let inputs: Vec<_> = node.inputs.iter().map(|value| value.map(input).transpose()).collect::<Result<_>>()?;
        let outputs = if control::OPERATORS.contains(&node.operator.as_str()) {
            control::evaluate(node, &inputs, &mut |graph, inputs: Vec<Value>| {
                let inputs = inputs.into_iter().map(Held::Host).collect();
                let outputs = self.run_graph(run, graph, inputs, Some(scope), Keep::Nothing)?;
                outputs.into_iter().map(|output| output.into_value(run.stream())).collect()
            })?
        } else {
            let (start, outputs) = (Instant::now(), specialise::evaluate(&self.runtime, node, &inputs)?);
            if let Some(timings) = &mut run.timings {
                timings.push(Timing { label: specialise::label(node), detail: "host".into(), time: start.elapsed() });
            }
            outputs
        };
        let last = node.outputs.iter().rposition(Option::is_some);
        ensure!(Unsupported: last.is_none_or(|last| last < outputs.len()), "it has only {} outputs", outputs.len());
        Ok(node
            .outputs
            .iter()
            .zip(outputs)
            .filter_map(|(value, output)| Some(((*value)?, Held::Host(output))))
            .collect())
    }
}
