//! Choosing engines, workspaces and packed filters.

use kernite::op::Conv;
use kernite::{Algorithm, DType, ErrorKind, Launch, PlanOptions, Result, Tensor, TensorDesc};
use testkit::devices;

use super::{Layer, cpu, floats, invalid, refused};

#[test]
fn algorithms_parse_from_their_names_and_cudnns() {
    for &algorithm in Algorithm::ALL {
        assert_eq!(algorithm.to_string().parse::<Algorithm>().unwrap(), algorithm);
    }
    for (name, algorithm) in [
        ("FWD_ALGO_IMPLICIT_PRECOMP_GEMM", Algorithm::ImplicitGemm),
        ("FWD_ALGO_WINOGRAD_NONFUSED", Algorithm::WinogradNonFused),
        ("BWD_DATA_ALGO_0", Algorithm::ImplicitGemm),
        ("BWD_DATA_ALGO_1", Algorithm::ImplicitGemm),
        ("BWD_DATA_ALGO_FFT", Algorithm::Fft),
        ("BWD_DATA_ALGO_FFT_TILING", Algorithm::FftTiled),
        ("BWD_DATA_ALGO_WINOGRAD", Algorithm::Winograd),
        ("BWD_FILTER_ALGO_3", Algorithm::ImplicitGemm),
    ] {
        assert_eq!(format!("CUDNN_CONVOLUTION_{name}").parse::<Algorithm>().unwrap(), algorithm);
    }
    invalid("strassen".parse::<Algorithm>(), "expected implicit-gemm, fft");
}

#[test]
fn the_default_plan_is_the_first_candidate() -> Result<()> {
    for device in devices() {
        let layer = Layer::new(device, 1);
        let (plan, candidates) =
            (device.plan(&layer.operation)?, device.candidates(&layer.operation, &PlanOptions::new()));
        assert_eq!(
            (plan.engine(), Some(plan.workspace_size())),
            (candidates[0].engine(), candidates[0].workspace_size())
        );
        assert!(candidates.is_sorted_by_key(|it| (it.refusal().is_some(), it.estimate())));
        for (index, candidate) in candidates.iter().enumerate() {
            assert!(
                candidates[..index].iter().all(|other| other.engine() != candidate.engine()),
                "{candidate:?} twice"
            );
        }
    }
    Ok(())
}

#[test]
fn a_forced_family_runs_or_says_why_not() -> Result<()> {
    for device in devices() {
        let layer = Layer::new(device, 2);
        let strided = Conv::new().stride([3, 3]).forward(layer.x.desc(), layer.w.desc())?;
        for &algorithm in Algorithm::ALL {
            let options = PlanOptions::new().algorithm(algorithm);
            let plan = device.plan_with(&layer.operation, &options)?;
            assert_eq!(plan.algorithm(), Some(algorithm));
            layer.run(&plan);
            if algorithm != Algorithm::ImplicitGemm {
                refused(device.plan_with(&strided, &options), ErrorKind::Unsupported, "stride");
            }
        }
        refused(device.plan_with(&strided, &PlanOptions::new().engine("steam")), ErrorKind::Unsupported, "named steam");
    }
    Ok(())
}

#[test]
fn the_cpu_needs_under_64_mb_at_any_batch() -> Result<()> {
    let cpu = cpu();
    for [batch, channels, side, window] in [[8, 512, 7, 3], [256, 64, 56, 3], [80, 32, 48, 13], [4096, 256, 14, 3]] {
        let x = TensorDesc::new(DType::F32, &[batch, channels, side, side])?;
        let w = TensorDesc::new(DType::F32, &[channels, channels, window, window])?;
        let conv = Conv::new().padding([window / 2; 2]);
        let sizes = [
            cpu.plan(&conv.forward(&x, &w)?)?.workspace_size(),
            cpu.plan(&conv.backward_data(&x, &w, &x)?)?.workspace_size(),
            cpu.plan(&conv.backward_filter(&x, &x, &w)?)?.workspace_size(),
        ];
        assert!(sizes.iter().all(|&bytes| bytes < 64_000_000), "{x}: {sizes:?}");
    }
    Ok(())
}

#[test]
fn a_workspace_limit_is_kept_down_to_none() -> Result<()> {
    for device in devices() {
        let layer = Layer::new(device, 3);
        for limit in [0, 1000, 100_000] {
            let plan = device.plan_with(&layer.operation, &PlanOptions::new().workspace_limit(limit))?;
            assert!(plan.workspace_size() <= limit);
            layer.run(&plan);
        }
        let starved = PlanOptions::new().algorithm(Algorithm::Fft).workspace_limit(8);
        refused(device.plan_with(&layer.operation, &starved), ErrorKind::Unsupported, "the limit is 8");
    }
    Ok(())
}

#[test]
fn a_workspace_may_have_any_alignment_but_not_be_short() -> Result<()> {
    for device in devices() {
        let layer = Layer::new(device, 4);
        let plan = device.plan_with(&layer.operation, &PlanOptions::new().algorithm(Algorithm::Fft))?;
        let (needed, mut y) = (plan.workspace_size(), layer.blank());
        let mut memory = Tensor::zeros(device, &TensorDesc::new(DType::U8, &[needed + 255])?)?;
        let mut run = |start, len, y: &mut Tensor| {
            let launch = Launch::on(device.stream()).workspace(memory.view_mut().narrow(0, start, len)?);
            plan.run_with(launch, layer.x.view(), layer.w.view(), y.view_mut())
        };
        invalid(run(0, needed - 1, &mut y), "the workspace has");
        assert!(y.to_vec::<f32>()?.iter().all(|value| value.is_nan()));
        for start in [0, 1, 255] {
            let mut y = layer.blank();
            run(start, needed, &mut y)?;
            layer.expect(&y);
        }
    }
    Ok(())
}

#[test]
fn a_packed_filter_serves_its_plan_and_any_other() -> Result<()> {
    for device in devices() {
        let layer = Layer::new(device, 5);
        let plan = |algorithm| {
            device.plan_with(&layer.operation, &PlanOptions::new().algorithm(algorithm).packed_filter(true))
        };
        let (packer, other) = (plan(Algorithm::Winograd)?, plan(Algorithm::ImplicitGemm)?);
        let packed = packer.pack(Layer::new(device, 5).w)?;
        for plan in [&packer, &packer.clone(), &other] {
            let mut y = layer.blank();
            plan.run(layer.x.view(), packed.view(), y.view_mut())?;
            layer.expect(&y);
        }
        assert_eq!(packed.into_tensor().to_vec::<f32>()?, layer.w.to_vec::<f32>()?);
        invalid(packer.pack(Tensor::zeros(device, &floats(&[32, 16, 1, 1]))?), "w is f32[32, 16, 1, 1]");
    }
    Ok(())
}

#[test]
fn a_filter_that_changes_in_place_is_never_stale() -> Result<()> {
    let (mut layer, other) = (Layer::new(&cpu(), 6), Layer::new(&cpu(), 7));
    let plan = cpu().plan_with(&layer.operation, &PlanOptions::new().packed_filter(true))?;
    layer.run(&plan);
    layer.x.view_mut().write(&other.x.to_vec::<f32>()?)?;
    layer.w.view_mut().write(&other.w.to_vec::<f32>()?)?;
    Layer { right: other.right, ..layer }.run(&plan);
    Ok(())
}
