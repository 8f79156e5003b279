//! Several processes under Open MPI's `mpirun`.

use std::path::Path;
use std::process::Command;

use kernite_nn::Weights;

use crate::{SMALL_MODEL, kernite, metrics, succeeds, workshop};

/// What `srun --mpi=pmix` leaves a rank to go by.
const AS_SLURM: [&str; 6] =
    ["env", "-u", "OMPI_COMM_WORLD_SIZE", "-u", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_STEP_NUM_TASKS=2"];

fn on_two_ranks(folder: &Path, wrapper: &[&str], line: &str) -> Command {
    let (alone, mut command) = (kernite(folder, line), Command::new("mpirun"));
    command.current_dir(folder).args(["-n", "2", "--oversubscribe", "--timeout", "60"]);
    // Containers often have no other user.
    command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    command.env("OMPI_MCA_btl", "self,vader").args(wrapper).arg(alone.get_program()).args(alone.get_args());
    command
}

#[test]
fn two_ranks_match_one_process_at_twice_the_batch() {
    let workshop = workshop();
    let folder = workshop.path();
    let plain = SMALL_MODEL.replace(r#"{ type = "batch-norm" },"#, "").replace("0.1", "0.0");
    std::fs::write(folder.join("plain.toml"), plain).unwrap();
    let train = "train --model plain.toml --data pictures --optimizer sgd";
    succeeds(&mut on_two_ranks(folder, &[], &format!("{train} --batch-size 5 --epochs 2 --out two")));
    succeeds(&mut on_two_ranks(folder, &AS_SLURM, "train --resume --epochs 3 --out two"));
    succeeds(&mut kernite(folder, &format!("{train} --batch-size 10 --epochs 3 --out one")));

    let [one, two] = ["one", "two"].map(|run| Weights::load(folder.join(run).join("model.safetensors")).unwrap());
    for ((name, one), (_, two)) in one.iter().zip(two.iter()) {
        assert!(one.values().iter().zip(two.values()).all(|(one, two)| (one - two).abs() < 1e-6), "{name}");
    }
    let [one, two] = ["one", "two"].map(|run| metrics(&folder.join(run))[2]["train_loss"].as_f64().unwrap());
    assert!((one - two).abs() < 1e-5, "{one} against {two}");
}

#[test]
fn a_fault_on_one_rank_ends_them_all() {
    let output = on_two_ranks(workshop().path(), &[], "train --out pictures --resume").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("pictures has no run"));
}
