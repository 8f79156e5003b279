use kernite::Device;
use kernite_cells::lif::{Cuba, Drive, Dynamics, Lif};
use kernite_cells::{Model, Network, Result, Simulation};
use testkit::{Random, devices};

use crate::{assert_near, usual_run};

/// One step of the equations for `[v, ge, gi]`, by the midpoint rule in many small pieces.
fn integrate(mut state: [f64; 3], d: &Dynamics) -> [f64; 3] {
    let slope = |[v, ge, gi]: [f64; 3]| {
        [(ge + gi - (v - d.rest_mv)) / d.membrane_ms, -ge / d.excitation_ms, -gi / d.inhibition_ms]
    };
    let moved = |from: [f64; 3], slope: [f64; 3], time: f64| [0, 1, 2].map(|k| from[k] + time * slope[k]);
    let piece = d.step_ms / 10.0;
    (0..10).for_each(|_| state = moved(state, slope(moved(state, slope(state), piece / 2.0)), piece));
    state
}

#[test]
fn every_device_follows_the_reference_step_by_step() -> Result {
    const CELLS: usize = 270;
    let mut random = Random::new(4);
    let mut edge = |source| (source, random.size(0..=CELLS - 1) as u32, random.real(-6.0, 7.0) as f32);
    // Cell 0 has more targets than a block has threads.
    let edges = Vec::from_iter((0..CELLS as u32).cycle().take(3000).chain([0; 300]).map(&mut edge));
    let start = Vec::from_iter((0..CELLS).map(|cell| -50.0 - (cell % 41) as f32 / 9.0));
    let mut dynamics = Dynamics::default();
    // One synaptic time equals the membrane's, where the usual closed form divides by 0.
    (dynamics.inhibition_ms, dynamics.refractory_ms, dynamics.rest_mv) = (20.0, 1.0, -44.0);
    let lif = Lif::new(Network::from_edges(CELLS, edges.clone())?, dynamics.clone(), start.clone())?;

    for device in devices() {
        let mut simulation = Simulation::lif(device, &lif.clone().with_probes(vec![vec![3]])?)?;
        let mut cells = Vec::from_iter(start.iter().map(|&v| [f64::from(v), 0.0, 0.0]));
        let (mut held, mut spikes) = (vec![0; CELLS], Vec::new());
        for now in 0..400 {
            let first = spikes.len();
            for ((cell, held), number) in cells.iter_mut().zip(&mut held).zip(0..) {
                *cell = integrate(*cell, &dynamics);
                if *held > 0 {
                    (cell[0], *held) = (-60.0, *held - 1);
                } else if cell[0] > -50.0 {
                    (cell[0], *held) = (-60.0, 10);
                    spikes.push([now, number]);
                }
            }
            for &(_, target, weight) in edges.iter().filter(|edge| spikes[first..].contains(&[now, edge.0])) {
                cells[target as usize][if weight < 0.0 { 2 } else { 1 }] += f64::from(weight);
            }
            simulation.advance(1)?;
            let what = format!("step {now} on {device:?}");
            assert_near(&what, &simulation.potentials()?, cells.iter().map(|cell| cell[0]), 3e-4);
            assert_near(&what, &simulation.probes()[now as usize..], [cells[3][0]], 3e-4);
        }
        assert!(spikes.len() > 150 && simulation.spikes() == spikes, "{} spikes", spikes.len());
    }
    Ok(())
}

#[test]
fn a_seed_fixes_the_run_however_its_steps_are_divided() -> Result {
    let mut settings = Cuba::default();
    settings.cells = 600;
    assert_ne!(Lif::cuba(&settings, 1)?.network(), Lif::cuba(&settings, 2)?.network());
    for device in devices() {
        let run = |pieces: &[usize]| -> Result<_> {
            let mut simulation = Simulation::lif(device, &Lif::cuba(&settings, 1)?)?;
            pieces.iter().try_for_each(|&steps| simulation.advance(steps))?;
            Ok((simulation.spikes().to_vec(), simulation.potentials()?))
        };
        assert!(run(&[700])? == run(&[3, 500, 197])?, "{device:?}");
    }
    Ok(())
}

/// Cells with no synapses, at a rest of -65 mV.
fn lone_cells(cells: usize, threshold_mv: f64, drive: &Drive, seed: u64) -> Result<Lif> {
    let mut dynamics = Dynamics::default();
    (dynamics.rest_mv, dynamics.threshold_mv) = (-65.0, threshold_mv);
    Lif::new(Network::from_edges(cells, [])?, dynamics, vec![-65.0; cells])?.with_drive(drive.clone(), seed)
}

#[test]
fn a_current_makes_a_cell_fire_when_the_equation_says() -> Result {
    let mut drive = Drive::default();
    drive.current_mv = 20.0;
    // The potential tends to -45 mV, so it reaches -50 after 20 ms times the logarithm of its distance over 5.
    let [first, later] = [20f64, 15.0].map(|distance| (200.0 * (distance / 5.0).ln()) as u32);
    for device in devices() {
        let mut simulation = Simulation::lif(device, &lone_cells(1, -50.0, &drive, 0)?)?;
        simulation.advance(600)?;
        assert_eq!(simulation.spikes(), [[first, 0], [first + 51 + later, 0]], "{device:?}");
    }
    Ok(())
}

#[test]
fn poisson_drive_follows_campbells_theorem_and_its_seed() -> Result {
    const CELLS: usize = 600;
    for (weight, synapse_ms) in [(0.5, 5.0), (-0.25, 10.0)] {
        let mut drive = Drive::default();
        (drive.poisson_hz, drive.poisson_mv) = (12_000.0, weight);
        let potentials = |device: &Device, seed, pieces: &[usize]| {
            let mut simulation = Simulation::lif(device, &lone_cells(CELLS, 1e3, &drive, seed)?)?;
            pieces.iter().try_for_each(|&steps| simulation.advance(steps))?;
            simulation.potentials()
        };
        let cpu = Device::open("cpu")?;
        let found = Vec::from_iter(potentials(&cpu, 1, &[1800])?.into_iter().map(f64::from));
        // The rate times the integral of one spike's effect on the potential, and of its square.
        let (mean, variance) =
            (-65.0 + 12.0 * weight * synapse_ms, 12.0 * (weight * synapse_ms).powi(2) / (2.0 * (20.0 + synapse_ms)));
        let moment = |power| found.iter().map(|v| (v - mean).powi(power)).sum::<f64>() / CELLS as f64;
        assert!(moment(1).abs() < 4.0 * (variance / CELLS as f64).sqrt(), "{}", moment(1));
        assert!((moment(2) / variance - 1.0).abs() < 4.0 * (2.0 / CELLS as f64).sqrt(), "{}", moment(2));
        assert_ne!(potentials(&cpu, 1, &[9])?, potentials(&cpu, 2, &[9])?);
        for device in devices() {
            // One spike more or less would move a potential by up to 0.08 mV.
            assert_near(device.name(), &potentials(device, 1, &[7, 1793])?, found.clone(), 2e-3);
        }
    }
    Ok(())
}

#[test]
fn other_sizes_keep_the_mean_number_of_inputs() -> Result {
    let mut settings = Cuba::default();
    for (cells, probability, inputs) in [(1, None, 1.0), (50, None, 50.0), (20_000, None, 80.0), (9, Some(0.0), 0.0)] {
        (settings.cells, settings.probability) = (cells, probability);
        let lif = Lif::cuba(&settings, 0)?;
        assert!((lif.network().synapses() as f64 / cells as f64 - inputs).abs() < 0.3, "{cells} cells");
        Simulation::lif(&devices()[0], &lif)?.advance(3)?;
    }
    Ok(())
}

#[test]
fn the_usual_network_fires_at_5_to_6_and_a_half_hz() {
    for device in devices() {
        let summary = usual_run(device, Model::Cuba, 0);
        assert!((5.0..=6.5).contains(&summary.mean_rate_hz.unwrap()), "{summary:?}");
    }
}
