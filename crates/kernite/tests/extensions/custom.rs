use kernite::custom::{Custom, Kernel};
use kernite::{AnyPlan, DType, Device, DeviceKind, ErrorKind, Result, Tensor, TensorDesc};
use testkit::{Random, devices};

use crate::assert_refused;
use crate::moving_average::moving_average;

#[test]
fn the_moving_average_is_centred_and_includes_both_ends() -> Result<()> {
    let cases = [(0, 3), (1, 0), (5, 1), (5, usize::MAX), (4_100, 0), (7_001, 33), (45_000, 10_000)];
    for (device, (n, radius)) in devices().iter().flat_map(|device| cases.map(|case| (device, case))) {
        let (row, mut random) = (TensorDesc::new(DType::F32, &[n])?, Random::new(n as u64));
        let values = Vec::from_iter((0..n).map(|_| random.real(-1.0, 2.0) as f32));
        let (x, mut y) = (Tensor::from_slice(device, &row, &values)?, Tensor::zeros(device, &row)?);
        device.plan(&moving_average(n, radius)?)?.run(&[x.view()], &mut [y.view_mut()])?;
        for (i, got) in y.to_vec::<f32>()?.into_iter().enumerate().step_by(1 + n / 10_000 * 10) {
            let window = &values[i.saturating_sub(radius)..=i.saturating_add(radius).min(n - 1)];
            let right = window.iter().copied().map(f64::from).sum::<f64>() / window.len() as f64;
            assert!((f64::from(got) - right).abs() < 2e-5, "{device:?}, n {n}: y[{i}] is {got}, not {right}");
        }
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn the_moving_average_compiles_as_cuda() -> Result<()> {
    testkit::assert_compiles_as_cuda(Device::open("cpu")?.plan(&moving_average(100, 3)?)?.check_cuda());
    Ok(())
}

fn pair() -> TensorDesc {
    TensorDesc::new(DType::F64, &[2]).unwrap()
}

fn build(kernel: Kernel) -> Result<Custom> {
    // SAFETY: each source that compiles touches `total[0..2]` and `step[0..2]` alone, an element to a thread.
    unsafe {
        kernel.build(|host| {
            let (total, step) = (host.output::<f64>("total")?, host.input::<f64>("step")?);
            total.iter_mut().zip(step).for_each(|(total, step)| *total += 0.1 * step + 5.0);
            Ok(())
        })
    }
}

fn accumulate(source: &'static str) -> Kernel {
    let kernel = Kernel::new("accumulate", source).output("total", &pair()).input("step", &pair()).grid(1, 2);
    kernel.scalar("rate", 0.1).bits("high", 3 << 40).define("EXTRA", 2)
}

const ACCUMULATE: &str = "KERNEL { total[THREAD_ID] += rate * step[THREAD_ID] + ((high >> 40) + EXTRA); }";

#[test]
fn every_kind_of_argument_arrives_and_a_run_can_be_recorded() -> Result<()> {
    for device in devices() {
        let (step, mut total) = (Tensor::from_slice(device, &pair(), &[1.0, 2.0])?, Tensor::zeros(device, &pair())?);
        let plan = device.plan(&build(accumulate(ACCUMULATE))?)?;
        let recording = device.stream().record(|| plan.run(&[step.view()], &mut [total.view_mut()]))?;
        (0..2).try_for_each(|_| recording.replay())?;
        let total = total.to_vec::<f64>()?;
        assert!((total[0] - 10.2).abs() + (total[1] - 10.4).abs() < 1e-14, "{total:?} on {device:?}");
    }
    Ok(())
}

#[test]
fn a_kernel_takes_any_number_of_tensors() -> Result<()> {
    let names = Vec::from_iter((0..40).map(|index| &*format!("x{index}").leak()));
    let terms = names.iter().map(|name| format!("{name}[THREAD_ID]")).collect::<Vec<_>>().join(" + ");
    let kernel = Kernel::new("sum", format!("KERNEL {{ total[THREAD_ID] = {terms}; }}")).grid(1, 2);
    let kernel = names.iter().fold(kernel, |kernel, name| kernel.input(name, &pair())).output("total", &pair());
    // SAFETY: each of the two threads touches its own element of each pair.
    let sum = unsafe {
        kernel.build(move |host| {
            let total = host.output::<f64>("total")?;
            total.fill(0.0);
            for name in &names {
                total.iter_mut().zip(host.input::<f64>(name)?).for_each(|(total, term)| *total += term);
            }
            Ok(())
        })?
    };
    for device in devices() {
        let terms = (0..40).map(|index| Tensor::from_slice(device, &pair(), &[1.0, f64::from(index)]));
        let (terms, mut total) = (terms.collect::<Result<Vec<_>>>()?, Tensor::zeros(device, &pair())?);
        let (plan, views) = (AnyPlan::from(device.plan(&sum)?), Vec::from_iter(terms.iter().map(Tensor::view)));
        device.stream().record(|| plan.run(&views, &mut [total.view_mut()], &[]))?.replay()?;
        assert_eq!(total.to_vec::<f64>()?, [40.0, 780.0]);
    }
    Ok(())
}

#[test]
fn kernels_that_differ_only_in_their_bodies_are_not_equal() -> Result<()> {
    let (one, other) = (build(accumulate(ACCUMULATE))?, build(accumulate(ACCUMULATE))?);
    assert!(one == one.clone() && one != other);
    Ok(())
}

#[test]
fn a_source_that_does_not_compile_gives_the_compilers_message() -> Result<()> {
    for device in devices().iter().filter(|device| device.kind() != DeviceKind::Cpu) {
        let plan = device.plan(&build(accumulate("KERNEL {\n\n  total[0] = misspelt;\n}"))?)?;
        let error = plan.measure().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Compilation);
        let message = error.to_string();
        assert!(message.contains("misspelt") && (message.contains(":3:") || message.contains("(3)")), "{message}");
    }
    Ok(())
}

#[test]
fn what_can_be_checked_is() -> Result<()> {
    let (kernel, cpu) = (accumulate(ACCUMULATE), Device::open("cpu")?);
    assert_refused(build(accumulate("void main() {}")), "`KERNEL {` once");
    assert_refused(build(kernel.clone().index("2n", 1)), "no C identifier");
    assert_refused(build(kernel.clone().index("rate", 1)), "two arguments named rate");
    assert_refused(build(kernel.clone().grid(1, 0)), "threads is 0");
    assert_refused(build(kernel.clone().input("none", &TensorDesc::new(DType::U8, &[0])?)), "none is empty");
    assert_refused(build(kernel.clone().output("o", &TensorDesc::strided(DType::U8, &[2], &[0])?)), "overlaps");
    assert_refused(build(Kernel::new("idle", "KERNEL {}")), "no output");

    let (plan, mut total) = (cpu.plan(&build(kernel)?)?, Tensor::zeros(&cpu, &pair())?);
    let narrow = Tensor::zeros(&cpu, &pair().with_dtype(DType::F32))?;
    assert_refused(plan.run(&[], &mut [total.view_mut()]), "is given 0 inputs, but takes 1");
    assert_refused(plan.run(&[narrow.view()], &mut [total.view_mut()]), "step is f32[2]");
    let mistyped = build(Kernel::new("mistyped", "KERNEL {}").output("total", narrow.desc()))?;
    assert_refused(cpu.plan(&mistyped)?.measure(), "takes it as f64");

    let greedy = Kernel::new("greedy", "KERNEL {}").output("total", &pair());
    // SAFETY: the source does nothing.
    let greedy =
        unsafe { greedy.build(|host| host.output::<f64>("total").and(host.output::<f64>("total")).map(drop))? };
    assert_refused(cpu.plan(&greedy)?.measure(), "taken twice");
    Ok(())
}
