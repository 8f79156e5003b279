//! Sparse networks.

use kernite::room::has_room;
use kernite::{Device, DeviceKind};

use crate::error::{Result, failure, require};

/// Kernels number cells and synapses with i32, and the LIF model has two conductances for each cell.
const MOST_CELLS: usize = 1 << 30;
const MOST_SYNAPSES: usize = i32::MAX as usize;

/// What building and running take at their peak, in bytes for each cell and for each synapse.
const HOST_BYTES: [f64; 2] = [160.0, 40.0];
const DEVICE_BYTES: [f64; 2] = [40.0, 8.0];

/// Weighted synapses between numbered cells, in compressed sparse rows: one row for each source.
#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub(crate) offsets: Vec<u32>,
    pub(crate) targets: Vec<u32>,
    pub(crate) weights: Vec<f32>,
}

impl Network {
    /// The network of `cells` with these `(source, target, weight)` synapses, in any order. Repeated ones all count.
    pub fn from_edges(cells: usize, edges: impl IntoIterator<Item = (u32, u32, f32)>) -> Result<Self> {
        check_size(&Device::open("cpu")?, cells, 0.0)?;
        let edges = Vec::from_iter(edges.into_iter().take(MOST_SYNAPSES + 1));
        check_size(&Device::open("cpu")?, cells, edges.len() as f64)?;
        for (index, &(source, target, weight)) in edges.iter().enumerate() {
            let is_inside = (source.max(target) as usize) < cells;
            require!(is_inside, "edge {index} runs from {source} to {target}, but there are {cells} cells");
            require!(weight.is_finite(), "edge {index} has the weight {weight}; expected a number");
        }
        Ok(Self::sorted(cells, || edges.iter().copied()))
    }

    /// A counting sort of valid edges, which keeps the order of each source's.
    pub(crate) fn sorted<I: Iterator<Item = (u32, u32, f32)>>(cells: usize, edges: impl Fn() -> I) -> Self {
        let mut next = starts(cells, edges().map(|(source, ..)| source as usize));
        let synapses = next[cells] as usize;
        let mut network = Self { offsets: next.clone(), targets: vec![0; synapses], weights: vec![0.0; synapses] };
        edges().for_each(|(source, target, weight)| {
            let place = &mut next[source as usize];
            (network.targets[*place as usize], network.weights[*place as usize]) = (target, weight);
            *place += 1;
        });
        network
    }

    /// The number of cells.
    pub fn cells(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The number of synapses.
    pub fn synapses(&self) -> usize {
        self.targets.len()
    }

    /// Each synapse as `(source, target, weight)`, in the order of the sources.
    pub fn edges(&self) -> impl Iterator<Item = (u32, u32, f32)> {
        self.offsets.windows(2).zip(0..).flat_map(move |(row, source)| {
            (row[0] as usize..row[1] as usize).map(move |at| (source, self.targets[at], self.weights[at]))
        })
    }
}

/// Where each of `buckets` starts once items with these keys are sorted, and then their total.
pub(crate) fn starts(buckets: usize, keys: impl Iterator<Item = usize>) -> Vec<u32> {
    let mut starts = vec![0; buckets + 1];
    keys.for_each(|key| starts[key + 1] += 1);
    (0..buckets).for_each(|bucket| starts[bucket + 1] += starts[bucket]);
    starts
}

/// Refuses a network that cannot be built here and run on `device`.
pub(crate) fn check_size(device: &Device, cells: usize, synapses: f64) -> Result {
    require!(cells > 0, "cells is 0; expected at least 1");
    let size = format!("{cells} cells with about {synapses:.0} synapses");
    let gpu = Some((device.clone(), DEVICE_BYTES)).filter(|_| device.kind() != DeviceKind::Cpu);
    for (device, [per_cell, per_synapse]) in [(Device::open("cpu")?, HOST_BYTES)].into_iter().chain(gpu) {
        let needed = (cells as f64 * per_cell + synapses * per_synapse) / 1e9;
        if let Some(memory) = device.memory().map(|bytes| bytes as f64 / 1e9).filter(|&memory| needed > memory) {
            return Err(failure!(
                TooLarge,
                "{size} need {needed:.1} GB of memory, but {} has {memory:.1}",
                device.name()
            ));
        }
    }
    if cells > MOST_CELLS || synapses > MOST_SYNAPSES as f64 {
        return Err(failure!(TooLarge, "{size} pass the limit of {MOST_CELLS} cells or {MOST_SYNAPSES} synapses"));
    }
    Ok(())
}

/// As [`check_size`] before anything is built, when a limit must also leave room beside what the process holds.
pub(crate) fn check_room_to_build(device: &Device, cells: usize, synapses: f64) -> Result {
    check_size(device, cells, synapses)?;
    let needed = cells as f64 * HOST_BYTES[0] + synapses * HOST_BYTES[1];
    has_room(needed as usize, 0)
        .then_some(())
        .ok_or_else(|| failure!(TooLarge, "the host has no room for {cells} cells with about {synapses:.0} synapses"))
}

/// Checks that every probe names cells below `cells`.
pub(crate) fn check_probes(probes: &[Vec<u32>], cells: usize) -> Result {
    let outside = probes.iter().flatten().find(|&&cell| cell as usize >= cells);
    outside.map_or(Ok(()), |cell| Err(failure!(Settings, "a probe names cell {cell}, but there are {cells} cells")))
}
