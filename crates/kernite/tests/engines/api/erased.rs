//! Plans without their operation's type.

use kernite::op::{Activation, BatchNorm, Binary, BinaryFn, Conv, Epilogue, MatMul};
use kernite::{Algorithm, AnyPlan, PlanOptions, Result};
use testkit::devices;

use super::{Layer, cpu, filled, floats, invalid, tensor, values};

#[test]
fn operands_come_in_the_order_of_the_typed_run() -> Result<()> {
    let names = |plan: AnyPlan| {
        let names = Vec::from_iter(plan.inputs().chain(plan.outputs()).map(|(name, _)| name));
        (names.join(", "), Vec::from_iter(plan.constants()))
    };
    let (cpu, x, w) = (cpu(), floats(&[2, 3, 4]), floats(&[3, 3, 1]));
    let fused = Conv::new().fused(&x, &w, &Epilogue::new().residual(&x))?;
    assert_eq!(names(cpu.plan(&fused)?.into()), ("x, w, residual, y".into(), vec![1]));
    assert_eq!(names(cpu.plan(&Conv::new().backward_data(&x, &w, &x)?)?.into()), ("dy, w, dx".into(), vec![1]));
    assert_eq!(names(cpu.plan(&Conv::new().backward_filter(&x, &x, &w)?)?.into()), ("x, dy, dw".into(), vec![]));
    let norm = AnyPlan::from(cpu.plan(&BatchNorm::new().training(&x)?)?);
    assert_eq!(Vec::from_iter(norm.outputs().map(|(_, desc)| desc.len())), [24, 3, 3]);
    Ok(())
}

#[test]
fn plans_of_one_form_share_their_packed_constants() -> Result<()> {
    let (cpu, options) = (cpu(), PlanOptions::new().engine("blocked-packed").packed_filter(true));
    let plan = |rows, depth| {
        cpu.plan_with(&MatMul::new(&floats(&[rows, depth]), &floats(&[depth, 2]))?, &options).map(AnyPlan::from)
    };
    let packed = plan(1, 2)?.pack_shared(vec![tensor(&cpu, &[2, 2], &[1.0, 2.0, 3.0, 4.0])])?;
    let run = |rows, depth| {
        let (a, mut c) = (filled(&cpu, &[rows, depth], 1.0), filled(&cpu, &[rows, 2], 0.0));
        let launch = kernite::Launch::on(cpu.stream());
        plan(rows, depth)?.run_packed(launch, Some(&packed), &[a.view()], &mut [c.view_mut()], &[])?;
        c.to_vec::<f32>()
    };
    assert_eq!(run(3, 2)?, [4.0, 6.0].repeat(3));
    assert!(run(3, 5).unwrap_err().to_string().contains("packed in another form"));
    Ok(())
}

#[test]
fn a_table_of_operands_is_run_and_checked() -> Result<()> {
    for device in devices() {
        let (a, b) = (tensor(device, &[2], &[5.0, -7.0]), tensor(device, &[2], &[1.0, 2.0]));
        let mut out = filled(device, &[2], 1.0);
        let subtract = device.plan(&Binary::new(BinaryFn::Subtract, a.desc(), b.desc(), a.desc())?)?;
        let plan = AnyPlan::from(subtract.clone());
        plan.run(&[a.view(), b.view().scaled(2.0)], &mut [out.view_mut().blend(1.0, 1.0)], &[])?;
        assert_eq!(values(&out), [4.0, -10.0]);
        subtract.into_in_place().run(&[b.view()], &mut [out.view_mut()], &[])?;
        assert_eq!(values(&out), [3.0, -12.0]);
        device.plan(&Activation::relu().forward(a.desc())?)?.into_in_place().run(&[], &mut [out.view_mut()], &[])?;
        assert_eq!(values(&out), [3.0, 0.0]);

        invalid(plan.run(&[a.view()], &mut [out.view_mut()], &[]), "is given 1 inputs, but takes 2");
        invalid(plan.run(&[a.view(), b.view()], &mut [], &[]), "is given 0 outputs, but takes 1");
        invalid(plan.run(&[a.view(), b.view()], &mut [out.view_mut()], &[1.0]), "is given 1 scalars, but takes 0");
        invalid(plan.run(&[a.view(), b.view().narrow(0, 0, 1)?], &mut [out.view_mut()], &[]), "b is f32[1]");
    }
    Ok(())
}

#[test]
fn constants_are_packed() -> Result<()> {
    for device in devices() {
        let (layer, weights) = (Layer::new(device, 1), Layer::new(device, 1).w);
        let options = PlanOptions::new().algorithm(Algorithm::Winograd).packed_filter(true);
        let (plan, mut y) = (AnyPlan::from(device.plan_with(&layer.operation, &options)?), layer.blank());
        invalid(plan.pack(Vec::new()), "is given 0 constants, but takes 1");
        let packed = plan.pack(vec![weights])?;
        plan.run(&[layer.x.view(), packed[0].view()], &mut [y.view_mut()], &[])?;
        layer.expect(&y);

        // Only the operand that was packed may use the packed form.
        let (a, b) = (tensor(device, &[2, 2], &[1.0, 2.0, 3.0, 4.0]), tensor(device, &[2, 2], &[0.0, 1.0, 1.0, 0.0]));
        let product = device.plan_with(&MatMul::new(a.desc(), b.desc())?, &PlanOptions::new().packed_filter(true))?;
        let (b, mut c) = (product.pack(b)?, filled(device, &[2, 2], f32::NAN));
        product.run(a.view(), b.view(), c.view_mut())?;
        assert_eq!(values(&c), [2.0, 1.0, 4.0, 3.0]);
        product.run(b.view(), a.view(), c.view_mut())?;
        assert_eq!(values(&c), [3.0, 4.0, 1.0, 2.0]);
    }
    Ok(())
}
