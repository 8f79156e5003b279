//! Streams, recordings and threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use kernite::op::{Binary, BinaryFn, Convert, Fill};
use kernite::{Algorithm, Launch, PlanOptions, Result, Stream, ViewMut};
use testkit::devices;

use super::{Layer, cpu, filled, floats, invalid, values};

#[test]
fn a_recording_runs_only_when_replayed_and_sees_new_contents() -> Result<()> {
    for device in devices() {
        let (mut sum, mut term) = (filled(device, &[3], 0.0), filled(device, &[3], 1.0));
        let add = device.plan(&Binary::new(BinaryFn::Add, sum.desc(), term.desc(), sum.desc())?)?;
        let twice =
            device.stream().record(|| (0..2).try_for_each(|_| add.run_in_place(sum.view_mut(), term.view())))?;
        assert_eq!(values(&sum), [0.0; 3]);
        twice.replay()?;
        term.view_mut().write(&[10f32, 20.0, 30.0])?;
        drop((term, add));
        let _takes_freed_memory = filled(device, &[3], f32::NAN);
        twice.replay()?;
        assert_eq!(values(&sum), [22.0, 42.0, 62.0]);
    }
    Ok(())
}

#[test]
fn a_replay_has_the_bits_of_a_run_even_after_the_scratch_has_grown() -> Result<()> {
    for device in devices() {
        let (layer, stream) = (Layer::new(device, 8), Stream::new(device)?);
        let (mut direct, mut replayed) = (layer.blank(), layer.blank());
        let run = |algorithm, y: ViewMut<'_>| {
            let plan = device.plan_with(&layer.operation, &PlanOptions::new().algorithm(algorithm))?;
            plan.run_with(Launch::on(&stream), layer.x.view(), layer.w.view(), y)
        };
        let recording = stream.record(|| run(Algorithm::ImplicitGemm, replayed.view_mut()))?;
        run(Algorithm::Fft, direct.view_mut())?;
        run(Algorithm::ImplicitGemm, direct.view_mut())?;
        recording.replay()?;
        stream.synchronize()?;
        layer.expect(&replayed);
        assert_eq!(values(&replayed), values(&direct));
    }
    Ok(())
}

#[test]
fn a_failed_recording_leaves_the_stream_usable() -> Result<()> {
    for device in devices() {
        let (stream, mut y) = (device.stream(), filled(device, &[1], 0.0));
        let (fill, nothing) = (device.plan(&Fill::new(y.desc(), 1.0)?)?, stream.record(|| Result::<()>::Ok(()))?);
        invalid(stream.record(|| fill.run(y.view_mut()).and_then(|()| y.to_vec::<f32>().map(drop))), "while recording");
        invalid(stream.record(|| stream.synchronize()), "while recording");
        invalid(stream.record(|| stream.record(|| Result::<()>::Ok(())).map(drop)), "already recording");
        invalid(stream.record(|| nothing.replay()), "is recording");
        assert!(catch_unwind(AssertUnwindSafe(|| stream.record(|| -> Result<()> { panic!("on purpose") }))).is_err());
        nothing.replay()?;
        fill.run(y.view_mut().blend(1.0, 1.0))?;
        assert_eq!(values(&y), [1.0]);
    }
    let fill = cpu().plan(&Fill::new(&floats(&[1]), 1.0)?)?;
    invalid(cpu().stream().record(|| fill.run(ViewMut::from_slice(&floats(&[1]), &mut [0f32])?)), "borrowed slice");
    Ok(())
}

#[test]
fn a_recording_takes_only_its_own_threads_runs() -> Result<()> {
    for device in devices() {
        let (mut y, count) = (filled(device, &[1], 0.0), device.plan(&Fill::new(&floats(&[1]), 1.0)?)?);
        let elsewhere =
            || thread::scope(|scope| scope.spawn(|| count.run(y.view_mut().blend(1.0, 1.0))).join().unwrap());
        device.stream().record(elsewhere)?.replay()?;
        assert_eq!(values(&y), [1.0]);
    }
    Ok(())
}

#[test]
fn replays_and_runs_that_share_a_tensor_take_turns() -> Result<()> {
    let (cpu, len) = (cpu(), 20_000);
    let (mut count, mut copy) = (filled(&cpu, &[len], 0.0), filled(&cpu, &[len], 0.0));
    let (one, keep) = (cpu.plan(&Fill::new(count.desc(), 1.0)?)?, cpu.plan(&Convert::new(count.desc(), copy.desc())?)?);
    let [first, second] = [Stream::new(&cpu)?, Stream::new(&cpu)?];
    let mut add_two = |stream: &Stream| {
        stream.record(|| (0..2).try_for_each(|_| one.run_with(Launch::on(stream), count.view_mut().blend(1.0, 1.0))))
    };
    let counters = [add_two(&first)?, add_two(&second)?];
    let snapshot = cpu.stream().record(|| keep.run(count.view(), copy.view_mut()))?;
    let is_whole = |values: Vec<f32>| values[0] % 2.0 == 0.0 && values.iter().all(|&value| value == values[0]);
    thread::scope(|scope| -> Result<()> {
        for counter in counters.iter().chain(&counters) {
            scope.spawn(|| (0..50).for_each(|_| counter.replay().unwrap()));
        }
        for _ in 0..50 {
            snapshot.replay()?;
            assert!(is_whole(values(&copy)) && is_whole(values(&count)));
            one.run(count.view_mut().blend(2.0, 1.0))?;
        }
        Ok(())
    })?;
    assert_eq!(values(&count), vec![500.0; len]);
    Ok(())
}

#[test]
fn replays_on_one_stream_do_not_share_scratch() -> Result<()> {
    let (cpu, options) = (cpu(), PlanOptions::new().algorithm(Algorithm::Winograd));
    let work = |seed| -> Result<()> {
        let layer = Layer::new(&cpu, seed);
        let (plan, mut y) = (cpu.plan_with(&layer.operation, &options)?, layer.blank());
        let recording = cpu.stream().record(|| plan.run(layer.x.view(), layer.w.view(), y.view_mut()))?;
        (0..20).try_for_each(|_| recording.replay().map(|()| layer.expect(&y)))
    };
    thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || work(seed).unwrap())));
    Ok(())
}

#[test]
fn eight_threads_share_a_plan_on_one_stream_or_their_own() -> Result<()> {
    for device in devices() {
        let plan = device.plan(&Layer::new(device, 0).operation)?;
        let work = |seed: u64| -> Result<()> {
            let stream = if seed < 4 { device.stream().clone() } else { Stream::new(device)? };
            let layer = Layer::new(device, seed);
            for _ in 0..10 {
                let mut y = layer.blank();
                plan.run_with(Launch::on(&stream), layer.x.view(), layer.w.view(), y.view_mut())?;
                stream.synchronize()?;
                layer.expect(&y);
            }
            Ok(())
        };
        thread::scope(|scope| (0..8).for_each(|seed| _ = scope.spawn(move || work(seed).unwrap())));
    }
    Ok(())
}
