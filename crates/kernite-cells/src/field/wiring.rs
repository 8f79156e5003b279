//! Placing cells and wiring them to their neighbours.

use kernite::Device;

use super::grid::{Grid, Point};
use super::{Field, Probe, Settings};
use crate::diagonals::arrange;
use crate::error::{Result, failure};
use crate::network::{Network, check_size};
use crate::random::Random;

/// The usual density settles in about ten rounds.
const MOST_ROUNDS: usize = 200;

impl Field {
    /// Places and wires the field that `seed` names. The time is linear in its synapses.
    ///
    /// A cell hears every cell and receptor in its reach, except that of two cells in each other's reach only the
    /// lower-numbered listens. Its weights start equal, and sum to 1.
    pub fn grow(settings: &Settings, seed: u64) -> Result<Self> {
        let cpu = Device::open("cpu")?;
        settings.check_size(&cpu)?;
        let (longest, mut random) = (settings.mean_reach() * (1.0 + settings.reach_spread), Random::new(seed));
        let (mut points, mut receptors) = (place(settings, longest, &mut random)?, Vec::new());
        for cluster in &settings.receptors {
            for _ in 0..settings.count(cluster) {
                let position = random.point(cluster.centre, cluster.radius);
                points.push(Point { position, reach: 0.0, id: points.len() as u32 });
                receptors.push(cluster.signal.clone());
            }
        }

        let (grid, mut edges) = (Grid::new(&points, longest), Vec::new());
        let cells = || grid.points.iter().filter(|point| (point.id as usize) < settings.cells);
        for cell in cells() {
            let (start, room) = (edges.len(), edges.capacity());
            let heard = grid.reached(cell).filter(|other| other.id > cell.id || !other.reaches(cell));
            heard.for_each(|other| edges.push((other.id, cell.id, 0.0)));
            let weight = ((edges.len() - start) as f32).recip();
            edges[start..].iter_mut().for_each(|edge| edge.2 = weight);
            if edges.capacity() > room {
                // Cells that were placed again crowd together, which can outgrow the estimate.
                check_size(&cpu, points.len(), edges.len() as f64)?;
            }
        }

        let within = |probe: &Probe| {
            let centre = Point { position: probe.centre.map(|at| at as f32), reach: probe.radius as f32, id: u32::MAX };
            cells().filter(|cell| centre.reaches(cell)).map(|cell| cell.id).collect()
        };
        let mut positions = vec![[0.0; 3]; points.len()];
        points.iter().for_each(|point| positions[point.id as usize] = point.position);
        let network = Network::sorted(points.len(), || edges.iter().copied());
        let mut order = Vec::from_iter(cells().map(|cell| cell.id).chain(settings.cells as u32..points.len() as u32));
        arrange(&network, &mut order[..settings.cells]);
        Ok(Self {
            network,
            dynamics: settings.dynamics.clone(),
            receptors,
            probes: settings.probes.iter().map(within).collect(),
            positions,
            order,
            seed,
        })
    }
}

/// Places every cell, and then again each that is lonely, until none is.
fn place(settings: &Settings, longest: f64, random: &mut Random) -> Result<Vec<Point>> {
    let (reach, spread, least) = (settings.mean_reach(), settings.reach_spread, settings.least_neighbours);
    let mut points = Vec::from_iter((0..settings.cells as u32).map(|id| {
        let reach = reach * random.between(1.0 - spread, 1.0 + spread);
        Point { position: random.point([0.0; 3], 1.0), reach: reach as f32, id }
    }));
    let mut lonely = Vec::new();
    for _ in 0..MOST_ROUNDS {
        let grid = Grid::new(&points, longest);
        lonely =
            Vec::from_iter((0..points.len()).filter(|&at| grid.reached(&grid.points[at]).take(least).count() < least));
        points = grid.points;
        if lonely.is_empty() {
            return Ok(points);
        }
        if lonely.len() == points.len() && points.len() >= 1000 {
            break;
        }
        lonely.iter().for_each(|&at| points[at].position = random.point([0.0; 3], 1.0));
    }
    Err(failure!(
        Settings,
        "{} of {} cells cannot find {least} others within a reach of {reach:.4}; raise reach or lower least_neighbours",
        lonely.len(),
        points.len()
    ))
}
