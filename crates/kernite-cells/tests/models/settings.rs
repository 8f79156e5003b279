use kernite::Device;
use kernite_cells::field::{self, Field, Signal};
use kernite_cells::{Config, ErrorKind, Model, Network, Result, Run, Simulation};

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect(words);
    assert!(error.kind() == kind && error.to_string().contains(words), "no {words:?} in {error:?}");
}

fn start(model: Model, text: &str) -> Result<Run> {
    Run::new(&Device::open("cpu")?, model, &text.parse()?, 10, 0)
}

#[test]
fn a_file_changes_only_what_it_names() -> Result {
    let text = "\u{feff}# From Notepad\r\n[field.dynamics]\r\npeak = 2\r\n\r\n\
        [[field.receptors]]\r\ncentre = [0, 0, 0.5]\r\nsignal = { period = 10, on = 2 }\r\n";
    let (config, usual) = (text.parse::<Config>()?, Config::default());
    assert_eq!((config.field.dynamics.peak, config.field.dynamics.trough), (2.0, -0.25));
    assert_eq!((config.field.receptors.len(), &config.field.receptors[0].signal), (1, &Signal::pulsed(10, 2)));
    assert_eq!((config.field.probes, config.cuba), (usual.field.probes, usual.cuba));
    Ok(())
}

#[test]
fn settings_stored_in_version_1_open_whole() -> Result {
    let stored = Config::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/config-v1/config.toml"))?;
    let (field, cuba) = (stored.field, stored.cuba);
    assert_eq!((field.cells, field.reach, field.dynamics.peak, field.probes.len()), (300, Some(0.3), 2.0, 3));
    assert_eq!((field.receptors[0].count, &field.receptors[0].signal), (Some(7), &Signal::pulsed(10, 2)));
    assert_eq!((cuba.probability, cuba.probes, cuba.dynamics.refractory_ms), (Some(0.05), Some(vec![4, 5]), 2.0));
    Ok(())
}

#[test]
fn settings_stored_in_version_2_open_whole() -> Result {
    let stored = Config::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/config-v2/config.toml"))?;
    assert_eq!((stored.model(None)?, stored.seed(), stored.steps()), (Model::Cuba, Some(u64::MAX), Some(250)));
    let drive = stored.drive();
    assert_eq!((drive.current_mv, drive.poisson_hz, drive.poisson_mv), (4.0, 1500.0, 1.5));
    assert_eq!((stored.cuba.cells, stored.cuba.dynamics.rest_mv, stored.field.cells), (300, -65.0, 2500));
    Ok(())
}

#[test]
fn the_model_is_the_one_asked_for_or_the_files() -> Result {
    let model = |text: &str, asked| text.parse::<Config>()?.model(asked);
    assert_eq!(model("model = 'CUBA'", None)?, Model::Cuba);
    assert_eq!(model("[field]", None)?, Model::Field);
    assert_eq!(model("model = 'cuba'\n[field]\n[cuba]", Some(Model::Field))?, Model::Field);
    assert_refused(model("[field]\n[cuba]", None), ErrorKind::Settings, "pass --model");
    for (text, asked) in
        [("[cuba]", Some(Model::Field)), ("[drive]", Some(Model::Field)), ("model = 'cuba'\n[field]", None)]
    {
        assert_refused(model(text, asked), ErrorKind::Settings, "would ignore them");
    }
    Ok(())
}

#[test]
fn potentials_that_overflow_are_an_error() -> Result {
    let config: Config = "field = { cells = 300, dynamics = { overshoot_gain = 1e6 } }".parse()?;
    for device in testkit::devices() {
        let mut run = Run::new(device, Model::Field, &config, 50, 0)?;
        assert_refused(run.advance(50), ErrorKind::Settings, "diverge: after 50 steps");
        assert_refused(run.save(tempfile::tempdir().unwrap()), ErrorKind::Settings, "not finite");
        let mut simulation = Simulation::field(device, &Field::grow(&config.field, 0)?)?;
        assert_refused(simulation.advance(1_000_000), ErrorKind::Settings, "after 1024 steps");
    }
    Ok(())
}

fn defaults_in_the_manual() -> &'static str {
    let manual = include_str!("../../../../docs/simulator.md");
    manual.split("```toml").nth(1).unwrap().split("```").next().unwrap()
}

#[test]
fn the_manual_shows_the_defaults() -> Result {
    assert_eq!(defaults_in_the_manual().parse::<Config>()?, Config::default());
    Ok(())
}

#[test]
fn fuzz_settings() {
    let cpu = Device::open("cpu").unwrap();
    let small = defaults_in_the_manual().replace("2500", "150").replace("4000", "150").replace("# ", "");
    let small = small.replace("reach = 0.15", "reach = 0.4");
    testkit::fuzz("simulator settings", 1000, |random| {
        let Ok(config) = random.damaged_text(&small).parse::<Config>() else { return false };
        let receptors = config.field.receptors.iter().filter_map(|cluster| cluster.count);
        // Sizes that are valid and merely slow have nothing to show.
        let is_slow = |count| (1000..1 << 30).contains(&count);
        if receptors.chain([config.field.cells, config.cuba.cells]).any(is_slow) {
            return true;
        }
        let run = Run::new(&cpu, random.pick(&[Model::Field, Model::Cuba]), &config, 5, 0);
        match run.map(|mut run| run.advance(9)) {
            Ok(Ok(steps)) => assert_eq!(steps, 5),
            Ok(diverged) => assert_refused(diverged, ErrorKind::Settings, "diverge"),
            Err(_) => return false,
        }
        true
    });
}

#[test]
fn each_mistake_in_a_file_is_named() {
    let mistakes = [
        ("[field]\n\nraech = 0.2", "line 3: unknown field `raech`"),
        ("cells = 10", "unknown field `cells`"),
        ("[cuba]\ncells = -4", "line 2"),
        ("[cuba]\nprobability = 0,5", "line 2"),
        ("[cuba]\nprobability = 2", "probability is 2"),
        ("[cuba.dynamics]\nstep_ms = 0", "step_ms is 0"),
        ("[field.dynamics]\npeak = nan", "peak is NaN"),
        ("[[field.receptors]]\nsignal.period = 0", "period is 0"),
        ("version = 3\nnovelty = 1", "version is 3"),
        ("model = 'cube'", "line 1: unknown model"),
        ("steps = 0", "steps is 0"),
        ("seed = -1", "line 1"),
        ("[drive]\npoisson_hz = -1", "poisson_hz is -1"),
        ("[drive]\npoisson_hz = 1e9", "100000 spikes a step"),
    ];
    mistakes.into_iter().for_each(|(text, words)| assert_refused(text.parse::<Config>(), ErrorKind::Settings, words));
    assert_refused(start(Model::Cuba, "cuba.probes = [4000]"), ErrorKind::Settings, "names cell 4000");
    assert_refused(start(Model::Cuba, "cuba.cells = 0"), ErrorKind::Settings, "cells is 0");
    assert_refused(start(Model::Field, "field.cells = 3"), ErrorKind::Settings, "each needs 3 others");
    assert_refused(start(Model::Field, "field.reach = 0.001"), ErrorKind::Settings, "raise reach");
}

#[test]
fn a_network_too_large_for_memory_is_refused_before_it_is_built() {
    let huge = [
        (Model::Field, "field.cells = 100_000_000_000"),
        (Model::Field, "field = { cells = 5_000_000, reach = 1 }"),
        (Model::Field, "field.receptors = [{ count = 9_000_000_000_000_000_000 }]"),
        (Model::Cuba, "cuba.cells = 1_000_000_000"),
        (Model::Cuba, "cuba = { cells = 1_000_000, probability = 0.5 }"),
    ];
    huge.into_iter().for_each(|(model, text)| assert_refused(start(model, text), ErrorKind::TooLarge, "synapses"));
}

#[test]
fn edges_are_sorted_and_checked() -> Result {
    let network = Network::from_edges(3, [(2, 0, 0.5), (0, 2, 1.0), (2, 0, 0.25)])?;
    assert!(network.edges().eq([(0, 2, 1.0), (2, 0, 0.5), (2, 0, 0.25)]));
    assert_refused(Network::from_edges(3, [(0, 1, 1.0), (0, 3, 1.0)]), ErrorKind::Settings, "edge 1 runs from 0 to 3");
    assert_refused(Network::from_edges(3, [(0, 1, f32::NAN)]), ErrorKind::Settings, "weight NaN");
    let listening_receptor = Field::new(network, field::Dynamics::default(), vec![Signal::default()], 0);
    assert_refused(listening_receptor, ErrorKind::Settings, "cell 2 is a receptor");
    Ok(())
}
