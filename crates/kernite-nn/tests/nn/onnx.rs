//! Exports, and predictors, which run them.

use std::io::Cursor;

use image::{ImageFormat, Rgb, RgbImage};
use kernite_nn::layer::{Layer, Linear};
use kernite_nn::{Blueprint, Dataset, Model, Precision, Predictor, Result, Shape, Weights};
use kernite_onnx::proto::{Message, ModelProto};

use crate::{assert_close, assert_fails, cpu, devices, examples, noise};

/// With weights that are neither ones nor zeros.
fn fitted(blueprint: Blueprint, input: Shape) -> Result<(Model, Weights)> {
    let data = Dataset::new(examples(input, 3), examples(input, 3), ["a", "b \"c\"", "é"].map(String::from).into());
    let (model, mut weights) = blueprint.fit(&data, None, 0)?;
    for (seed, name) in (0..).zip(Vec::from_iter(weights.iter().map(|(name, _)| name.to_owned()))) {
        let values = weights.get_mut(&name).unwrap().values_mut();
        let spread = if values.len() > 512 { 0.01 } else { 0.3 };
        noise(seed, values.len()).into_iter().zip(values).for_each(|(noise, value)| *value += spread * noise);
    }
    Ok((model, weights))
}

fn every_layer() -> Result<(Model, Weights)> {
    fitted(Blueprint::from_toml(include_str!("../every-layer.toml"))?, [3, 12, 12])
}

fn png(seed: u32) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    let picture = RgbImage::from_fn(20, 15, |x, y| Rgb([x * 12, y * 16, seed * 60].map(|value| value as u8)));
    picture.write_to(&mut bytes, ImageFormat::Png).unwrap();
    bytes.into_inner()
}

/// In f64 a predictor runs the trainer's pass, which shares nothing with the export.
#[test]
fn an_export_gives_what_the_trainers_pass_does() -> Result<()> {
    let joins = fitted(Blueprint::from_toml(include_str!("../every-join.toml"))?, [3, 12, 12])?;
    let unet = fitted(Blueprint::find("unet")?, [1, 13, 18])?;
    assert_eq!(unet.0.output(), [3, 13, 18]);
    for ((model, weights), devices) in [(every_layer()?, devices()), (joins, devices()), (unet, vec![cpu()])] {
        let inputs = noise(1, 3 * model.input().iter().product::<usize>());
        let expected = Predictor::new(&cpu(), &model, &weights, 3, Precision::F64)?.run(&inputs)?;
        for device in devices {
            let found = Predictor::new(&device, &model, &weights, 2, Precision::F32)?.run(&inputs)?;
            assert_close(device.name(), &found, &expected, 1e-4);
        }
        let rough = Predictor::new(&cpu(), &model, &weights, 3, Precision::Bf16)?.run(&inputs)?;
        assert_close("bf16", &rough, &expected, 0.1);
    }
    Ok(())
}

#[test]
fn threads_share_a_predictor_that_was_read_from_bytes() -> Result<()> {
    let (model, weights) = every_layer()?;
    let (pictures, folder) = ([0, 1, 2, 3].map(png), tempfile::tempdir().unwrap());
    let paths = [0, 1, 2, 3].map(|index| folder.path().join(format!("{index}.png")));
    paths.iter().zip(&pictures).for_each(|(path, bytes)| std::fs::write(path, bytes).unwrap());
    let stored =
        Blueprint::from_toml(&model.to_toml()?)?.with_arrays(Weights::from_bytes(&weights.to_bytes()?)?).load()?;
    let expected = Predictor::new(&cpu(), &stored.0, &stored.1, 1, Precision::F32)?.predict(&paths)?;

    let predictor =
        Predictor::from_onnx(&cpu(), model.to_onnx(&weights)?, 1, Precision::F32, &mut |text| panic!("{text}"))?;
    assert_eq!([1, 2].map(|class| predictor.model().class(class)), ["b \"c\"", "é"]);
    std::thread::scope(|scope| {
        for (picture, expected) in pictures.iter().zip(expected) {
            let (predictor, expected) = (&predictor, expected.unwrap().output);
            scope.spawn(move || {
                for _ in 0..20 {
                    let found = predictor.predict_bytes(&[picture]).unwrap().remove(0).unwrap();
                    assert_close("logits", &found.output, &expected, 1e-6);
                }
            });
        }
    });
    assert_fails(predictor.predict_bytes(&[&pictures[0][..40]])?.remove(0), &["cannot read the picture"]);
    Ok(())
}

#[test]
fn a_file_from_elsewhere_is_taken_for_imagenets_or_refused() -> Result<()> {
    let model = Model::new([3, 8, 8], [Layer::global_average_pool(), Linear::new(1000).into()])?;
    let exported = ModelProto::decode(&model.to_onnx(&model.initial_weights(0))?[..]).unwrap();
    let read = |change: &dyn Fn(&mut ModelProto), warn: &mut dyn FnMut(String)| {
        let mut proto = exported.clone();
        change(&mut proto);
        Predictor::from_onnx(&cpu(), proto.encode_to_vec(), 4, Precision::F32, warn)
    };
    let fix_batch = |proto: &mut ModelProto| {
        let input = proto.graph.as_mut().unwrap().input[0].r#type.as_mut().unwrap().tensor_type.as_mut().unwrap();
        let batch = &mut input.shape.as_mut().unwrap().dim[0];
        (batch.dim_value, batch.dim_param) = (Some(2), None);
        proto.metadata_props.clear();
    };
    let mut warnings = Vec::new();
    let foreign = read(&fix_batch, &mut |warning| warnings.push(warning))?;
    assert!(warnings.len() == 1 && warnings[0].contains("ImageNet"), "{warnings:?}");
    assert_eq!(foreign.model().class(1), "goldfish");
    let inputs = noise(0, 3 * 192);
    assert_close("logits", &foreign.run(&inputs)?, &read(&|_| (), &mut drop)?.run(&inputs)?, 1e-6);

    let too_many = serde_json::json!(vec!["a"; 1001]).to_string();
    for (index, value, words) in
        [(0, "2", "version is 2"), (1, &*too_many, "1001"), (2, "{\"std\": [0]}", "std"), (3, "", "loss")]
    {
        assert_fails(read(&|proto| proto.metadata_props[index].value = value.into(), &mut drop), &["kernite.", words]);
    }
    let second_input = |proto: &mut ModelProto| {
        let inputs = &mut proto.graph.as_mut().unwrap().input;
        inputs.push(inputs[0].clone());
        inputs[1].name = "mask".into();
    };
    assert_fails(read(&second_input, &mut drop), &["mask", "one float32 input"]);
    Ok(())
}
