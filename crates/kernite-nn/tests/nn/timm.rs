//! timm's `config.json`, and weights as PyTorch's users save them.

use std::fs;

use kernite_nn::layer::{BatchNorm, Conv, Layer, Linear, Pool};
use kernite_nn::{Array, Blueprint, Dataset, Model, Precision, Predictor, Result, Weights};
use serde_json::{Value, json};

use crate::{assert_fails, cpu, examples, noise};

/// A ResNet of one block.
fn resnet(channels: usize, classes: usize, activation: Layer, pool: Layer) -> Model {
    let conv = |name, kernel| Conv::new(64, kernel).padding(kernel / 2).bias(false).stride(kernel / 3).named(name);
    let norm = |name| BatchNorm::new().named(name);
    let body = [conv("conv1", 3), norm("bn1"), activation.clone(), conv("conv2", 3), norm("bn2")];
    let stem = [conv("conv1", 7), norm("bn1"), activation.clone(), Layer::max_pool(Pool::new(3).stride(2).padding(1))];
    let rest = [Layer::residual(body, []).named("layer1.0"), activation, pool, Linear::new(classes).named("fc")];
    Model::new([channels, 16, 16], stem.into_iter().chain(rest)).unwrap()
}

fn plain(classes: usize) -> Weights {
    resnet(3, classes, Layer::relu(), Layer::global_average_pool()).initial_weights(0)
}

fn find(mut config: Value, weights: &Weights) -> Result<Blueprint> {
    let folder = tempfile::tempdir().unwrap();
    config["model_args"]["layers"] = json!([1, 0, 0, 0]);
    config.as_object_mut().unwrap().entry("architecture").or_insert("resnet18".into());
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    weights.save(folder.path().join("model.safetensors"))?;
    Blueprint::find(folder.path().to_str().unwrap())
}

fn outputs(model: &Model, weights: &Weights) -> Vec<f32> {
    let input = noise(0, model.input().iter().product());
    Predictor::new(&cpu(), model, weights, 1, Precision::F32).unwrap().run(&input).unwrap()
}

fn renamed(weights: &Weights, rename: impl Fn(&str) -> Option<String>) -> Weights {
    let mut result = Weights::default();
    for (name, array) in weights.iter() {
        rename(name).iter().for_each(|name| result.insert(name, array.clone()));
    }
    result
}

#[test]
fn every_form_of_a_config_gives_the_same_model() -> Result<()> {
    let (names, weights) = (json!(["cat", "1", "dog"]), plain(3));
    let text = |config| find(config, &weights)?.load()?.0.to_toml();
    let expected = text(json!({
        "num_classes": 3, "label_names": names, "global_pool": "avg",
        "pretrained_cfg": {
            "input_size": [3, 224, 224], "interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center",
            "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "num_classes": 1000,
        },
    }))?;
    assert!(expected.contains(r#"classes = ["cat", "1", "dog"]"#), "{expected}");
    for config in [
        json!({"pretrained_cfg": {"num_classes": 3, "label_names": names, "crop_pct": null}}),
        json!({"num_classes": 3, "label_names": {"2": "dog", "0": "cat"}, "pretrained_cfg": {"label_names": ["a"]}}),
        json!({"num_classes": 3, "labels": names, "num_features": 64, "input_size": [3, 224, 224]}),
        json!({"architecture": "resnet18.a1_in1k", "num_classes": 3, "label_names": names}),
        json!({"architecture": "gluon_resnet34_v1b", "num_classes": 3, "label_names": names}),
        json!({"num_classes": 3, "label_names": names, "model_args": {"num_classes": 3, "aa_layer": null}}),
        json!({"num_classes": 3, "label_names": names, "model_args": {"avg_down": false, "drop_path_rate": 0.1}}),
    ] {
        assert_eq!(text(config.clone())?, expected, "{config}");
    }
    let squashed = text(json!({"num_classes": 3, "crop_mode": "squash", "interpolation": "lanczos"}))?;
    assert!(squashed.contains("squash = true") && squashed.contains("lanczos"), "{squashed}");
    assert_eq!(find(json!({}), &plain(1000))?.load()?.0.class(1), "goldfish");
    Ok(())
}

#[test]
fn model_args_are_applied_or_refused_by_name() -> Result<()> {
    let expected = resnet(1, 2, Layer::silu(), Layer::global_max_pool());
    let (weights, arguments) =
        (expected.initial_weights(0), json!({"act_layer": "silu", "in_chans": 1, "global_pool": "max"}));
    let config = json!({"num_classes": 2, "input_size": [3, 16, 16], "model_args": arguments});
    let (model, loaded) = find(config, &weights)?.load()?;
    assert_eq!(outputs(&model, &loaded), outputs(&expected, &weights));

    for (key, value) in [
        ("act_layer", json!("prelu")),
        ("norm_layer", json!("evonorms0")),
        ("replace_stem_pool", json!(true)),
        ("drop_path_rate", json!(2)),
        ("global_pool", json!("catavgmax")),
        ("output_stride", json!(4)),
        ("cardinality", json!(2)),
        ("num_classes", json!(5)),
        ("channels", json!([1u64 << 60, 1, 1, 1])),
        ("invented", json!(1)),
    ] {
        assert_fails(
            find(json!({"num_classes": 2, "model_args": {key: value}}), &weights),
            &["config.json", "model_args", key],
        );
    }
    assert_fails(find(json!({"num_classes": 2, "label_names": {"2": "a"}}), &weights), &["label_names", "class 2"]);
    assert_fails(find(json!({"crop_mode": "border"}), &weights), &["crop_mode"]);
    Ok(())
}

#[test]
fn a_classifier_may_have_a_spare_class_or_be_absent() -> Result<()> {
    let config = |classes, offset| json!({"num_classes": classes, "label_offset": offset, "input_size": [3, 16, 16]});
    let [whole, offset] = [config(3, 0), config(2, 1)].map(|config| find(config, &plain(3)).unwrap().load().unwrap());
    crate::assert_close("logits", &outputs(&offset.0, &offset.1), &outputs(&whole.0, &whole.1)[1..], 1e-6);

    let backbone = renamed(&plain(3), |name| (!name.starts_with("fc")).then(|| format!("module.{name}")));
    assert_fails(find(config(0, 0), &backbone)?.load(), &["no classifier"]);
    let data =
        Dataset::new(examples([3, 16, 16], 3), examples([3, 16, 16], 3), ["a", "b", "c"].map(String::from).into());
    let (model, weights) = find(config(0, 0), &backbone)?.fit(&data, None, 1)?;
    assert_eq!((model.output(), weights.get("conv1.weight")), ([3, 1, 1], plain(3).get("conv1.weight")));
    Ok(())
}

#[test]
fn a_transformer_is_fitted_to_other_classes_and_another_size() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let arguments = json!({"embed_dim": 3, "depth": 1, "patch_size": 4, "img_size": 8});
    let config = json!({"architecture": "deit_tiny_distilled_patch16_224", "num_classes": 2, "model_args": arguments});
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let linear = |name, features| Linear::new(features).per_position().named(name);
    let norm = |name| Layer::layer_norm(1e-6).named(name);
    let head = |name| vec![Layer::select(0, Some(1)), Linear::new(2).named(name)];
    let layers = [
        Conv::new(3, 4).stride(4).named("patch_embed.proj"),
        Layer::tokens(1).named("dist_token"),
        Layer::tokens(1).named("cls_token"),
        Layer::position_embedding().named("pos_embed"),
        norm("blocks.0.norm1"),
        Layer::attention(3).named("blocks.0.attn"),
        norm("blocks.0.norm2"),
        linear("blocks.0.mlp.fc1", 12),
        linear("blocks.0.mlp.fc2", 3),
        norm("norm"),
        Layer::sum([head("head"), head("head_dist")]),
    ];
    let mut weights = Model::new([3, 8, 8], layers)?.initial_weights(0);
    let places = [[9.0; 3], [8.0; 3], [0.0; 3], [1.0; 3], [0.0; 3], [1.0; 3]];
    weights.insert("pos_embed", Array::new(&[1, 6, 3], places.concat())?);
    weights.save(folder.path().join("model.safetensors"))?;

    let data = Dataset::new(examples([3, 8, 8], 3), examples([3, 8, 8], 3), ["a", "b", "c"].map(String::from).into());
    let (_, fitted) = Blueprint::find(folder.path().to_str().unwrap())?.fit(&data, Some(12), 0)?;
    assert_eq!(["head.bias", "head_dist.bias"].map(|name| fitted.get(name).unwrap().sizes()), [[3]; 2]);
    // As timm's `resample_abs_pos_embed` gives them.
    let expected = [&[9.0, 8.0][..], &[-5.0 / 76.0, 0.5, 81.0 / 76.0].repeat(3)].concat();
    let found: Vec<_> = fitted.get("pos_embed").unwrap().values().iter().copied().step_by(3).collect();
    crate::assert_close("pos_embed", &found, &expected, 1e-5);
    Ok(())
}

#[test]
fn the_prefixes_of_pytorchs_wrappers_are_stripped() -> Result<()> {
    let (weights, config) = (plain(2), json!({"num_classes": 2}));
    for (from, to) in [
        ("", "module."),
        ("", "_orig_mod.module."),
        ("", "module._orig_mod."),
        ("", "model."),
        ("layer1.0.", "layer1.0._fsdp_wrapped_module._checkpoint_wrapped_module."),
    ] {
        let mut wrapped = renamed(&weights, |name| Some(name.replacen(from, to, 1)));
        wrapped.insert("n_averaged", Array::new(&[], vec![3.0])?);
        assert!(find(config.clone(), &wrapped)?.load()?.1 == weights, "{to}");
    }

    // A layer may have a wrapper's name, and two arrays may not claim one place.
    let model = Model::new([2, 1, 1], [Linear::new(2).named("module")])?;
    let own = model.initial_weights(0);
    let mut wrapped = renamed(&own, |name| Some(format!("module.{name}")));
    assert_eq!(outputs(&model, &wrapped), outputs(&model, &own));
    wrapped.insert("module.bias", own.get("module.bias").unwrap().clone());
    assert_fails(Predictor::new(&cpu(), &model, &wrapped, 1, Precision::F32), &["have module.module.bias"]);
    Ok(())
}

#[test]
fn a_file_in_the_wrong_place_is_named_with_the_way_on() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let files: [(&[u8], &[&str]); 5] = [
        (b"PK\x03\x04\0\0\x08\x08\0\0archive/data.pkl", &["PyTorch", "save_file"]),
        (b"\x80\x02\x8a\x0al\xfc\x9cF", &["PyTorch", "save_file"]),
        (b"\x08\x08\x12\x07pytorch", &["ONNX", "--weights"]),
        (b"version https://git-lfs.github.com/spec/v1\n", &["git lfs pull"]),
        (b"{\"architecture\": \"resnet18\"}", &["JSON", "folder"]),
    ];
    for (bytes, words) in files {
        fs::write(&path, bytes).unwrap();
        assert_fails(Blueprint::find(path.to_str().unwrap()), words);
        assert_fails(Weights::load(&path), words);
    }
    plain(2).save(&path).unwrap();
    assert_fails(Blueprint::find(path.to_str().unwrap()), &["safetensors", "--weights"]);
    assert_fails(Weights::load(folder.path()), &["folder", "--model"]);

    fs::write(folder.path().join("config.json"), files[4].0).unwrap();
    fs::write(folder.path().join("pytorch_model.bin"), files[0].0).unwrap();
    assert_fails(Blueprint::find(folder.path().to_str().unwrap()), &["pytorch_model.bin", "save_file"]);
}
