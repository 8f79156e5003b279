use kernite::Device;
use kernite_cells::field::{Dynamics, Field, Phase, Settings, Signal};
use kernite_cells::{Config, Model, Network, Result, Run, Simulation};
use testkit::devices;

use crate::{assert_near, usual_run};

/// The model at its default constants, as its description reads. Activity is in hundredths, which is exact.
#[derive(Clone)]
struct Cell {
    inputs: Vec<(usize, f32)>,
    v: f32,
    energy: f32,
    phase: Phase,
    signal: f32,
    activity: i32,
}

fn step(cell: &mut Cell, before: &[Cell]) -> bool {
    let was = cell.phase;
    match was {
        _ if cell.inputs.is_empty() => return false,
        Phase::Stable => {
            cell.v = 0.5 * (cell.v + cell.inputs.iter().map(|&(j, weight)| weight * before[j].signal).sum::<f32>());
            if cell.v > 0.5 && cell.energy > 1.0 {
                (cell.energy, cell.phase) = (cell.energy - 1.0, Phase::Ignition);
            } else {
                cell.energy += 1.0;
                learn(cell, before);
            }
        }
        Phase::Ignition => {
            cell.v *= 1.75;
            cell.phase = if cell.v > 1.0 { Phase::Overshoot } else { was };
        }
        Phase::Overshoot => {
            cell.v = 0.5 * (cell.v - 0.5);
            cell.phase = if cell.v < -0.25 { Phase::Cooling } else { was };
        }
        Phase::Cooling => {
            cell.v = 0.75 * (cell.v + 0.1);
            (cell.energy, cell.phase) =
                if cell.v > 0.0 { (cell.energy, Phase::Stable) } else { (cell.energy + 1.0, was) };
        }
    }
    cell.signal = f32::from(cell.v > 0.5);
    cell.activity = (cell.activity + if cell.v > 0.5 { 10 } else { -10 }).clamp(0, 100);
    (was, cell.phase) == (Phase::Stable, Phase::Ignition)
}

fn learn(cell: &mut Cell, before: &[Cell]) {
    let activities = Vec::from_iter(cell.inputs.iter().map(|&(j, _)| before[j].activity));
    let (least, greatest) = (*activities.iter().min().unwrap(), *activities.iter().max().unwrap());
    if least < greatest {
        for ((_, weight), activity) in cell.inputs.iter_mut().zip(activities) {
            *weight +=
                0.1 * (1.0 - cell.activity as f32 / 100.0) * (activity - least) as f32 / (greatest - least) as f32;
        }
        let total: f32 = cell.inputs.iter().map(|input| input.1).sum();
        cell.inputs.iter_mut().for_each(|input| input.1 /= total);
    }
}

/// Several tiles of cells, of which those far from the receptors start silent, and a last one that is not full.
const CELLS: usize = 1100;

fn small_field() -> Result<Field> {
    let mut settings = Settings::default();
    settings.cells = CELLS;
    settings.receptors.iter_mut().for_each(|cluster| cluster.count = Some(12));
    settings.receptors[1].signal = Signal::pulsed(9, 4);
    settings.receptors[1].signal.level = 0.93;
    Field::grow(&settings, 5)?.with_probes(vec![(0..CELLS as u32).collect(), vec![7]])
}

#[test]
fn every_device_follows_the_reference_step_by_step() -> Result {
    let field = small_field()?;
    for device in devices() {
        let blank = Cell { inputs: Vec::new(), v: 0.0, energy: 0.0, phase: Phase::Stable, signal: 0.0, activity: 0 };
        let (mut cells, mut spikes, mut simulation) =
            (vec![blank; CELLS + 24], Vec::new(), Simulation::field(device, &field)?);
        field.network().edges().for_each(|(j, i, weight)| cells[i as usize].inputs.push((j as usize, weight)));
        for now in 0..150 {
            for (receptor, cell) in cells[CELLS..].iter_mut().enumerate() {
                cell.activity = if receptor < 12 { 100 } else { 93 * i32::from(now % 9 < 4) };
                cell.signal = cell.activity as f32 / 100.0;
            }
            let before = cells.clone();
            spikes.extend((0..CELLS as u32).filter(|&i| step(&mut cells[i as usize], &before)).map(|i| [now, i]));
            simulation.advance(1)?;

            let (what, v) =
                (format!("step {now} on {device:?}"), || cells[..CELLS].iter().map(|cell| f64::from(cell.v)));
            assert_near(&what, &simulation.potentials()?, v(), 1e-5);
            assert!(simulation.phases()?.iter().eq(cells[..CELLS].iter().map(|cell| &cell.phase)), "{what}");
            let probes = [v().sum::<f64>() / CELLS as f64, cells[7].v.into()];
            assert_near(&what, &simulation.probes()[2 * now as usize..], probes, 1e-5);
        }
        assert!(spikes.len() > 200 && simulation.spikes() == spikes, "{} spikes", spikes.len());
        let learned = simulation.learned()?;
        let right = |(j, i, _)| cells[i as usize].inputs.iter().find(|input| input.0 == j as usize).unwrap().1.into();
        let got = Vec::from_iter(learned.edges().map(|edge| edge.2));
        assert_near("the weights", &got, learned.edges().map(|edge: (u32, u32, f32)| right(edge)), 1e-5);
        assert!(learned.synapses() == field.network().synapses() && learned != *field.network());
    }
    Ok(())
}

#[test]
fn a_seed_fixes_the_run_however_its_steps_are_divided() -> Result {
    assert_eq!(small_field()?.network(), small_field()?.network());
    for device in devices() {
        let run = |pieces: &[usize]| -> Result<_> {
            let mut simulation = Simulation::field(device, &small_field()?)?;
            pieces.iter().try_for_each(|&steps| simulation.advance(steps))?;
            Ok((simulation.spikes().to_vec(), simulation.probes().to_vec(), simulation.learned()?))
        };
        assert!(run(&[200])? == run(&[1, 0, 130, 3, 66])?, "{device:?}");
    }
    Ok(())
}

#[test]
fn a_replay_has_the_same_frames_however_its_steps_are_divided() -> Result {
    let mut config = Config::default();
    config.field.cells = 300;
    let frames = |pieces: &[usize]| -> Result<String> {
        // So many steps that only every fourth is filmed.
        let (mut run, folder) =
            (Run::new(&Device::open("cpu")?, Model::Field, &config, 2500, 0)?, tempfile::tempdir().unwrap());
        pieces.iter().try_for_each(|&steps| run.advance(steps).map(drop))?;
        run.save(&folder)?;
        let report = std::fs::read_to_string(folder.path().join("report.html")).unwrap();
        Ok(report.split(r#""frames":""#).nth(1).and_then(|rest| rest.split('"').next()).unwrap().into())
    };
    let whole = frames(&[2500])?;
    assert_eq!(whole.len(), 625 * 300 * 4 / 3);
    assert!(whole == frames(&[2, 130, 3, 66, 2500])? && whole == frames(&[1; 2500])?);
    Ok(())
}

#[test]
fn wiring_follows_reach_and_the_lower_number_listens() -> Result {
    let mut settings = Settings::default();
    (settings.cells, settings.reach, settings.reach_spread) = (400, Some(0.3), 0.0);
    let field = Field::grow(&settings, 3)?;
    let at = field.positions();
    let is_near = |i: usize, j: usize| i != j && (0..3).map(|k| (at[i][k] - at[j][k]).powi(2)).sum::<f32>() < 0.09;
    for i in 0..400 {
        assert!(at[i].iter().map(|x| x * x).sum::<f32>() <= 1.0 && (0..400).filter(|&j| is_near(i, j)).count() >= 3);
        let heard = Vec::from_iter((i..at.len()).filter(|&j| is_near(i, j)));
        let inputs = field.network().edges().filter(|edge| edge.1 as usize == i).map(|(j, _, w)| (j as usize, w));
        assert!(inputs.eq(heard.iter().map(|&j| (j, 1.0 / heard.len() as f32))), "cell {i}");
    }
    Ok(())
}

#[test]
fn noise_has_its_probability_and_is_the_same_on_every_device() -> Result {
    let mut dynamics = Dynamics::default();
    (dynamics.integration, dynamics.spike_potential) = (1.0, 1e6);
    // Each cell counts the signals of one receptor.
    let network = Network::from_edges(4, [(2, 0, 1.0), (3, 1, 1.0)])?;
    let counts = |device: &Device, seed| {
        let field = Field::new(network.clone(), dynamics.clone(), vec![Signal::noisy(0.25); 2], seed)?;
        let mut simulation = Simulation::field(device, &field)?;
        simulation.advance(2000).and_then(|()| simulation.potentials())
    };
    let cpu = Device::open("cpu")?;
    let right = counts(&cpu, 1)?;
    assert_near("the signals in 2000 steps", &right, [500.0; 2], 70.0);
    assert!(right[0] != right[1] && right != counts(&cpu, 2)?);
    devices().iter().try_for_each(|device| counts(device, 1).map(|got| assert_eq!(got, right)))
}

/// Ten seeds of a NumPy model gave 12,080 to 12,620 synapses, 1,120 to 1,720 cells and 28,000 to 40,000 spikes.
#[test]
fn the_usual_field_has_the_statistics_of_the_numpy_model() {
    for device in devices() {
        let runs = [0, 1, 2].map(|seed| usual_run(device, Model::Field, seed));
        let mean = |figure: fn(&kernite_cells::Summary) -> usize| runs.iter().map(figure).sum::<usize>() / runs.len();
        assert!((12_080..=12_620).contains(&mean(|run| run.synapses)), "{runs:?}");
        assert!((1_120..=1_720).contains(&mean(|run| run.cells_fired)), "{runs:?}");
        assert!((28_000..=40_000).contains(&mean(|run| run.spikes)), "{runs:?}");
        assert!(runs.iter().all(|run| run.most_spikes <= 111), "{runs:?}");
    }
}
