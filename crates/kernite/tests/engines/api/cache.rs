//! Operations as keys, and the cache of plans.

use std::collections::HashSet;

use kernite::op::{Conv, Epilogue, Fill};
use kernite::{Algorithm, Device, PlanCache, PlanOptions, Result};
use testkit::devices;

use super::{Layer, cpu, filled, floats, values};

#[test]
fn operations_are_equal_when_their_settings_and_operands_are() -> Result<()> {
    let (x, w) = (floats(&[1, 2, 5, 5]), floats(&[2, 2, 3, 3]));
    let each = || -> Result<_> {
        let plain = Conv::new().forward(&x, &w)?;
        Ok([
            plain.clone().with_output(&plain.output().channels_last())?,
            plain,
            Conv::new().flip_filter(true).forward(&x, &w)?,
            Conv::new().allow_tf32(true).forward(&x, &w)?,
            Conv::new().forward(&x, &w.channels_last())?,
        ])
    };
    assert_eq!(HashSet::<_>::from_iter(each()?.into_iter().chain(each()?)).len(), 5);
    Ok(())
}

#[test]
fn a_cached_plan_is_of_its_own_operation_device_and_options() -> Result<()> {
    let (plans, portable) = (PlanCache::new(), Device::open("cpu@portable")?);
    for device in devices().iter().chain([&portable]).flat_map(|device| [device; 2]) {
        for value in [0.0, -0.0, 1.5, f32::NAN] {
            let mut y = filled(device, &[1], 7.0);
            let fill = Fill::new(y.desc(), value.into())?;
            assert_eq!(plans.plan(device, &fill)?.device(), device);
            plans.plan(device, &fill)?.run(y.view_mut())?;
            assert_eq!(format!("{:?}", values(&y)), format!("{:?}", [value]));
        }
    }
    let opened = HashSet::<_>::from_iter(devices().iter().chain([&portable]).map(Device::name)).len();
    assert_eq!(format!("{plans:?}"), format!("PlanCache({} entries)", 4 * opened));

    let layer = Layer::new(&cpu(), 0);
    for algorithm in [Algorithm::Fft, Algorithm::Winograd, Algorithm::Fft] {
        let plan = plans.plan_with(&cpu(), &layer.operation, &PlanOptions::new().algorithm(algorithm))?;
        assert_eq!(plan.algorithm(), Some(algorithm));
    }
    // With nothing fused it has the same settings and operands as the plain one, but another type.
    layer.run(&plans.plan(&cpu(), &layer.operation)?);
    let fused = Conv::new().padding([1, 1]).fused(layer.x.desc(), layer.w.desc(), &Epilogue::new())?;
    let mut y = layer.blank();
    plans.plan(&cpu(), &fused)?.run(layer.x.view(), layer.w.view(), None, None, y.view_mut())?;
    layer.expect(&y);
    Ok(())
}
