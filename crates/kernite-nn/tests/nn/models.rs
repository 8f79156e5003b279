//! Model files, built-in networks and weights.

use kernite_nn::layer::{Layer, Linear};
use kernite_nn::{Array, Blueprint, Dataset, Examples, Model, Precision, Predictor, Result, Shape, Weights};

use crate::{assert_close, assert_fails, cpu};

const EVERY_LAYER: &str = include_str!("../every-layer.toml");

fn data(shape: Shape, classes: usize) -> Dataset {
    let examples = Examples::from_pixels(shape, &vec![0; shape.iter().product()]).unwrap().with_labels(&[0]).unwrap();
    Dataset::new(examples.clone(), examples, (0..classes).map(|class| format!("class {class}")).collect())
}

fn read(text: &str) -> Result<Model> {
    Ok(Blueprint::from_toml(text)?.fit(&data([3, 12, 12], 4), None, 0)?.0)
}

#[test]
fn built_in_networks_have_their_known_sizes() {
    let fit = |name, shape, classes| Blueprint::find(name).unwrap().fit(&data(shape, classes), None, 0).unwrap().0;
    assert_eq!(fit("cnn", [1, 28, 28], 10).parameter_count(), 421_834);
    let counts = [
        ("alexnet", 61_100_840),
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
        ("resnext50d_32x4d", 25_048_136),
        ("mobilenetv2_100", 3_504_872),
        ("mobilenetv3_large_100", 5_483_032),
        ("efficientnet_b0", 5_288_548),
        ("convnext_atto", 3_695_520),
        ("deit_tiny_distilled_patch16_224", 5_910_800),
    ];
    for (name, count) in counts {
        assert_eq!(fit(name, [3, 224, 224], 1000).parameter_count(), count, "{name}");
    }
    for shape in [[1, 28, 28], [3, 33, 18], [3, 1, 7]] {
        assert_eq!(fit("autoencoder", shape, 0).output(), shape);
    }
}

#[test]
fn a_model_reads_its_own_files() {
    let (model, folder) = (read(EVERY_LAYER).unwrap(), tempfile::tempdir().unwrap());
    let weights = model.initial_weights(7);
    std::fs::write(folder.path().join("model.toml"), model.to_toml().unwrap()).unwrap();
    weights.save(folder.path().join("model.safetensors")).unwrap();
    let found = || Blueprint::find(folder.path().to_str().unwrap()).unwrap();
    let (again, loaded) = found().load().unwrap();
    assert_eq!(
        (again.to_toml().unwrap(), &loaded, again.class(3)),
        (model.to_toml().unwrap(), &weights, "class 3".into())
    );

    assert_eq!(found().fit(&data([3, 12, 12], 4), None, 0).unwrap().1, weights);
    let (_, refitted) = found().fit(&data([3, 12, 12], 6), None, 0).unwrap();
    let changed: Vec<_> =
        weights.iter().filter(|(name, array)| refitted.get(name) != Some(array)).map(|(name, _)| name).collect();
    assert_eq!(changed, ["head.bias", "head.weight"]);
    assert_eq!(refitted.get("head.bias").unwrap().sizes(), [6]);
}

#[test]
fn a_graph_reads_its_own_file_and_names_its_arrays_as_pytorch_would() {
    let model = read(include_str!("../every-join.toml")).unwrap();
    let again = read(&model.to_toml().unwrap()).unwrap();
    assert_eq!(
        (again.to_toml().unwrap(), again.initial_weights(1)),
        (model.to_toml().unwrap(), model.initial_weights(1))
    );
    let weights = model.initial_weights(0);
    let expected: [(_, &[_]); 5] = [
        ("gate.1.1.weight", &[8, 8, 1, 1]),
        ("token", &[1, 1, 12]),
        ("places", &[1, 10, 12]),
        ("attention.qkv.weight", &[36, 12]),
        ("gamma", &[12]),
    ];
    for (name, sizes) in expected {
        assert_eq!(weights.get(name).map(Array::sizes), Some(sizes), "{name}");
    }
}

#[test]
fn a_file_as_windows_saves_it_reads_the_same() {
    let saved = format!("\u{feff}{}", EVERY_LAYER.replace('\n', "\r\n").replace("\"batch-norm\"", "'Batch_Norm'"));
    assert_eq!(read(&saved).unwrap().to_toml().unwrap(), read(EVERY_LAYER).unwrap().to_toml().unwrap());
}

#[test]
fn a_layers_name_does_not_change_its_first_weights() {
    let drawn = |name: &str| {
        let model = read(&format!("layers = [{{type='linear', name='{name}'}}]")).unwrap();
        model.initial_weights(0).get(&format!("{name}.weight")).cloned().unwrap()
    };
    assert_eq!(drawn("t\u{ea}te"), drawn("te\u{302}te"));
}

#[test]
fn faults_in_a_file_name_the_layer() {
    let cases: [(&str, &[&str]); 22] = [
        ("{type='conv', channels=4, kernel=13}", &["layer 0 (conv)", "[3, 12, 12]", "13"]),
        ("{type='relu'}, {type='conv', name='c', channels=4, kernel=3, groups=2}", &["layer c", "2 groups"]),
        ("{type='conv', channels=4, kernel=3, strides=2}", &["layer 0", "strides"]),
        ("{type='conv', channels=-4, kernel=3}", &["layer 0", "channels", "-4"]),
        ("{type='conv', kernel=3}", &["layer 0", "channels"]),
        ("{type='convolution'}", &["layer 0", "convolution", "conv-transpose"]),
        ("{type='residual', body=[{type='relu', slope=1}]}", &["layer 0.body.0", "slope"]),
        ("{type='residual', body=[{type='max-pool', kernel=2}]}", &["layer 0 (residual)", "[3, 6, 6]", "[3, 12, 12]"]),
        ("{type='sum', branches=[[], [{type='relu', slope=1}]]}", &["layer 0.1.0", "slope"]),
        ("{type='sum', branches=[[], [{type='max-pool', kernel=2}]]}", &["layer 0 (sum)", "[3, 6, 6]", "[3, 12, 12]"]),
        ("{type='concat', branches=[[], [{type='global-max-pool'}]]}", &["layer 0 (concat)", "[3, 1, 1]"]),
        ("{type='product', branches=[[]]}", &["layer 0 (product)", "2 branches"]),
        ("{type='output-of', layer='b'}, {type='linear', name='b'}", &["layer 0", "earlier", "\"b\""]),
        ("{type='relu'}, {type='output-of', layer='input'}, {type='linear'}", &["nothing reads", "layer 0 (relu)"]),
        ("{type='attention', heads=2}", &["layer 0", "2 heads", "3 channels"]),
        ("{type='group-norm', groups=2}", &["layer 0", "2 groups"]),
        ("{type='select', start=140, count=5}", &["layer 0", "140", "144"]),
        ("{type='reshape', shape=[5]}", &["layer 0", "432"]),
        ("{type='unpool'}", &["layer 0", "max-pool"]),
        ("{type='linear', features=3}", &["layer 0", "4 classes"]),
        ("{type='linear', features=99999999}", &["layer 0", "limit"]),
        ("{type='relu', name='a'}, {type='linear', name='a'}", &["two layers are named a"]),
    ];
    for (layers, words) in cases {
        assert_fails(read(&format!("layers = [{layers}]")), words);
    }
    assert_fails(read("version = 2"), &["version is 2"]);
    assert_fails(read("\n\nlayers = ]"), &["line 3"]);
}

#[test]
fn a_file_may_name_the_hard_activations() -> Result<()> {
    for (layer, expected) in [
        ("type='hard-swish'", [0.0, -0.375, 1.125, 4.0]),
        ("type='hard_sigmoid'", [0.0, 0.25, 0.75, 1.0]),
        ("type='hard-sigmoid', slope=0.2", [0.0, 0.2, 0.8, 1.0]),
    ] {
        let blueprint = Blueprint::from_toml(&format!("loss = 'squared-error'\nlayers = [{{{layer}}}]"))?;
        let (model, weights) = blueprint.fit(&data([1, 2, 2], 0), None, 0)?;
        let found = Predictor::new(&cpu(), &model, &weights, 1, Precision::F32)?.run(&[-4.0, -1.5, 1.5, 4.0])?;
        assert_close(layer, &found, &expected, 1e-6);
    }
    Ok(())
}

#[test]
fn linear_layers_and_reshapes_keep_pytorchs_order() {
    let input: Vec<_> = (0..12).map(|value| value as f32).collect();
    let mut weights = Weights::default();
    let identity = (0..144).map(|index| f32::from(index % 13 == 0)).collect();
    weights.insert("fc.weight", Array::new(&[12, 12], identity).unwrap());
    for before in
        [vec![], vec![Layer::flatten()], vec![Layer::flatten(), Layer::relu()], vec![Layer::reshape([3, 2, 2])]]
    {
        let layers = before.into_iter().chain([Linear::new(12).bias(false).named("fc"), Layer::reshape([2, 3, 2])]);
        let model = Model::new([2, 2, 3], layers).unwrap();
        assert_eq!(Predictor::new(&cpu(), &model, &weights, 2, Precision::F32).unwrap().run(&input).unwrap(), input);
    }
}

#[test]
fn weights_of_another_model_are_refused() {
    let model = |features, bias| Model::new([2, 1, 1], [Linear::new(features).bias(bias).named("fc")]).unwrap();
    let load = |into: Model, from: Model| Predictor::new(&cpu(), &into, &from.initial_weights(0), 1, Precision::F32);
    assert_fails(load(model(2, true), model(3, true)), &["fc.weight", "[3, 2]", "[2, 2]"]);
    assert_fails(load(model(2, true), model(2, false)), &["no fc.bias"]);
    assert_fails(load(model(2, false), model(2, true)), &["have fc.bias"]);
}
