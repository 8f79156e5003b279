//! CPU bodies that call back into Kernite, or hold a replay up while other threads work.

use std::sync::{Arc, Barrier, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use kernite::custom::{Custom, Host, Kernel};
use kernite::op::Fill;
use kernite::{DType, Device, Plan, Recording, Result, Tensor, TensorDesc, View, ViewMut};

use crate::assert_refused;

fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

fn number(value: f32) -> Tensor {
    Tensor::from_slice(&cpu(), &TensorDesc::new(DType::F32, &[1]).unwrap(), &[value]).unwrap()
}

/// `y = x + body()`, for one number.
fn adding(body: impl Fn(&Host<'_>) -> Result<f32> + Send + Sync + 'static) -> Result<Plan<Custom>> {
    let desc = *number(0.0).desc();
    let kernel = Kernel::new("adding", "KERNEL {}").input("x", &desc).output("y", &desc);
    // SAFETY: the source does nothing.
    let operation = unsafe {
        kernel.build(move |host| {
            let (x, y) = (host.input::<f32>("x")?, host.output::<f32>("y")?);
            y[0] = x[0] + body(host)?;
            Ok(())
        })?
    };
    cpu().plan(&operation)
}

fn record(plan: &Plan<Custom>, x: &Tensor, y: &mut Tensor) -> Result<Recording> {
    cpu().stream().record(|| plan.run(&[x.view()], &mut [y.view_mut()]))
}

/// Fails rather than hang.
fn ends(test: fn() -> Result<()>) -> Result<()> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(test()));
    receiver.recv_timeout(Duration::from_secs(120)).expect("a deadlock or a panic")
}

/// 3, by way of a run, a replay and two transfers on the default stream.
fn three() -> Result<f32> {
    let mut sum = number(1.0);
    let one = cpu().plan(&Fill::new(sum.desc(), 1.0)?)?;
    one.run(sum.view_mut().blend(1.0, 1.0))?;
    cpu().stream().record(|| one.run(sum.view_mut().blend(1.0, 1.0)))?.replay()?;
    cpu().stream().synchronize()?;
    Ok(sum.to_vec::<f32>()?[0])
}

#[test]
fn a_body_may_run_replay_and_copy_beside_other_threads() -> Result<()> {
    fn work(plan: &Plan<Custom>, x: &Tensor) -> Result<()> {
        for _ in 0..30 {
            let (mut direct, mut replayed) = (number(0.0), number(0.0));
            plan.run(&[x.view()], &mut [direct.view_mut()])?;
            record(plan, x, &mut replayed)?.replay()?;
            assert_eq!([direct.to_vec::<f32>()?, replayed.to_vec()?], [[23.0], [23.0]]);
        }
        Ok(())
    }
    ends(|| {
        let x = Arc::new(number(10.0));
        let captured = x.clone();
        let plan = adding(move |host| {
            host.parallel(0..4, |_| assert_eq!(three().unwrap(), 3.0));
            Ok(three()? + captured.to_vec::<f32>()?[0])
        })?;
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| work(&plan, &x).unwrap())));
        Ok(())
    })
}

#[test]
fn a_body_that_would_wait_for_its_own_replay_is_refused() -> Result<()> {
    ends(|| {
        static Y: OnceLock<Tensor> = OnceLock::new();
        static ITSELF: OnceLock<Recording> = OnceLock::new();
        let (x, mut y) = (number(1.0), number(0.0));
        let plan = adding(|host| {
            host.parallel(0..8, |_| assert_refused(Y.wait().to_vec::<f32>(), "shares with a replay"));
            assert_refused(ITSELF.wait().replay(), "shares with a replay");
            Ok(Y.wait().to_vec::<f32>()?[0])
        })?;
        let recording = record(&plan, &x, &mut y)?;
        Y.get_or_init(|| y);
        assert_refused(ITSELF.get_or_init(|| recording).replay(), "shares with a replay");
        assert_eq!(Y.wait().to_vec::<f32>()?, [0.0], "the failure left the tensor claimed or changed");
        Ok(())
    })
}

#[test]
fn replays_that_only_read_the_same_tensor_run_at_once() -> Result<()> {
    ends(|| {
        static BOTH_ARE_INSIDE: Barrier = Barrier::new(3);
        let plan = adding(|_| {
            (0..2).for_each(|_| _ = BOTH_ARE_INSIDE.wait());
            Ok(1.0)
        })?;
        let (x, mut ys) = (number(1.0), [number(0.0), number(0.0)]);
        let recordings = ys.each_mut().map(|y| record(&plan, &x, y).unwrap());
        thread::scope(|scope| {
            recordings.iter().for_each(|recording| _ = scope.spawn(|| recording.replay().unwrap()));
            BOTH_ARE_INSIDE.wait();
            let meanwhile = three().and_then(|three| Ok(three + x.to_vec::<f32>()?[0]));
            BOTH_ARE_INSIDE.wait();
            assert_eq!(meanwhile.unwrap(), 4.0);
        });
        assert_eq!(ys.map(|y| y.to_vec::<f32>().unwrap()), [[2.0], [2.0]]);
        Ok(())
    })
}

#[test]
fn a_bodys_destructor_may_use_the_stream() -> Result<()> {
    struct Reader;
    impl Drop for Reader {
        fn drop(&mut self) {
            assert_eq!(three().unwrap(), 3.0);
        }
    }
    ends(|| {
        let (reader, x, mut y) = (Reader, number(1.0), number(0.0));
        let plan = adding(move |_| Ok(size_of_val(&reader) as f32))?;
        let abandoned = cpu().stream().record(|| {
            plan.run(&[x.view()], &mut [y.view_mut()])?;
            drop(plan);
            cpu().stream().synchronize()
        });
        assert_refused(abandoned, "while recording");
        Ok(())
    })
}

#[test]
fn an_output_that_overlaps_an_input_is_not_handed_out() -> Result<()> {
    let (cpu, desc, mut value) = (cpu(), *number(0.0).desc(), 1.0f32);
    let pointer = (&raw mut value).cast::<u8>();
    // SAFETY: `value` outlives the run, which is refused before anything is written.
    let (x, y) = unsafe { (View::from_raw(&cpu, &desc, pointer)?, ViewMut::from_raw(&cpu, &desc, pointer)?) };
    assert_refused(adding(|_| Ok(1.0))?.run(&[x], &mut [y]), "y spans memory that x spans too");
    Ok(())
}
