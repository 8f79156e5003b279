//! Models: layers checked against each other, and where they come from.

mod adopt;
mod blueprint;
mod description;
mod embedding;
mod fit;
mod graph;
mod hub;
mod text;
mod timm;
mod unroll;
mod zoo;

pub use blueprint::Blueprint;
pub(crate) use fit::check_shape;
pub(crate) use graph::{Graph, Node, image_desc};
pub(crate) use timm::{CONFIG_FILE, imagenet_classes, imagenet_preprocess, is_config};

use self::zoo::Architecture;
use crate::error::{Result, ensure, error};
use crate::layer::{Kind, Layer, Role};
use crate::room::has_room;
use crate::settings::not_negative;
use crate::{Examples, Loss, Preprocess, Shape, Weights};

/// The names of a model's two files in a folder.
pub(crate) const DESCRIPTION_FILE: &str = "model.toml";
pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
/// In a run's folder, the weights of its best epoch.
pub(crate) const BEST_FILE: &str = "best.safetensors";

/// The first weights, the trainer's with their gradient and two moments, and a checkpoint's arrays and bytes, in f32.
const HOST_BYTES_PER_PARAMETER: usize = 4 * (1 + 4 + 2 * 3);

/// A graph of layers whose shapes fit, with its loss and the preparation of its input. It holds no weights.
#[derive(Clone, Debug)]
pub struct Model {
    pub(crate) input: Shape,
    layers: Vec<Layer>,
    pub(crate) graph: Graph,
    pub(crate) loss: Loss,
    pub(crate) preprocess: Preprocess,
    classes: Vec<String>,
    /// What timm builds it from, if it began as one of timm's.
    architecture: Option<Architecture>,
}

impl Model {
    /// A classifier of inputs of this shape. A layer that does not fit is an error that names it.
    pub fn new(input: Shape, layers: impl IntoIterator<Item = Layer>) -> Result<Self> {
        let layers: Vec<_> = layers.into_iter().collect();
        let graph = Graph::new(input, &layers)?;
        let (loss, preprocess, classes, architecture) = Default::default();
        Ok(Self { input, layers, graph, loss, preprocess, classes, architecture })
    }

    /// Trains it for another loss.
    #[must_use]
    pub fn with_loss(self, loss: Loss) -> Self {
        Self { loss, ..self }
    }

    /// Says how pictures become inputs.
    pub fn with_preprocess(self, preprocess: Preprocess) -> Result<Self> {
        preprocess.check(self.input[0])?;
        Ok(Self { preprocess, ..self })
    }

    /// Names the outputs. Those past the last name go by their numbers.
    pub fn with_classes(self, classes: Vec<String>) -> Result<Self> {
        self.check_classes(classes.len())?;
        Ok(Self { classes, ..self })
    }

    /// Freezes the layer or block of this name: see [`Layer::frozen`].
    pub fn freeze(&mut self, name: &str) -> Result<()> {
        self.named(name)?.for_each(|node| node.tuning.frozen = Some(true));
        Ok(())
    }

    /// Multiplies the learning rate of the layer or block of this name.
    pub fn scale_rate(&mut self, name: &str, factor: f64) -> Result<()> {
        not_negative("the rate factor", factor)?;
        self.named(name)?.for_each(|node| *node.tuning.rate_factor.get_or_insert(1.0) *= factor);
        Ok(())
    }

    /// The shape of one input.
    pub fn input(&self) -> Shape {
        self.input
    }

    /// The shape of one output.
    pub fn output(&self) -> Shape {
        self.graph.last().to
    }

    /// What training minimises.
    pub fn loss(&self) -> Loss {
        self.loss
    }

    /// Whether it classifies each pixel: its loss [classifies](Loss::classifies), and its output is a map.
    pub fn segments(&self) -> bool {
        self.loss.classifies() && self.output()[1..] != [1, 1]
    }

    /// How many classes it tells apart. With a lone map and binary cross-entropy that is 2, and for squared error 0.
    pub fn class_count(&self) -> usize {
        match (self.loss, self.output()[0]) {
            (Loss::SquaredError, _) => 0,
            (Loss::BinaryCrossEntropy, 1) if self.segments() => 2,
            (_, outputs) => outputs,
        }
    }

    /// How it takes pictures. One that segments must see all of each.
    pub(crate) fn framing(&self) -> Preprocess {
        if self.segments() { self.preprocess.clone().crop(1.0).squash(true) } else { self.preprocess.clone() }
    }

    /// The name of the class with this index.
    pub fn class(&self, index: usize) -> String {
        self.classes.get(index).cloned().unwrap_or_else(|| index.to_string())
    }

    /// How many values it learns, frozen ones included.
    pub fn parameter_count(&self) -> usize {
        self.graph
            .parameters()
            .filter(|parameter| parameter.role != Role::Statistic)
            .map(|parameter| parameter.len())
            .sum()
    }

    /// Weights drawn as PyTorch draws them, from a generator that is the same on every machine.
    pub fn initial_weights(&self, seed: u64) -> Weights {
        let parameters = self.graph.parameters().enumerate();
        Weights(
            parameters.map(|(position, parameter)| (parameter.name.clone(), parameter.draw(seed, position))).collect(),
        )
    }

    /// Refuses a model that the host could not hold, before any of its weights are made.
    pub(crate) fn check_room(&self) -> Result<()> {
        let count = self.parameter_count();
        let bytes = count.saturating_mul(HOST_BYTES_PER_PARAMETER) as u64;
        ensure!(Model: has_room(bytes), "the host has no room for the {bytes} bytes that training {count} parameters takes");
        Ok(())
    }

    /// Refuses examples that it cannot be trained or tested on.
    pub(crate) fn check_examples(&self, examples: &Examples) -> Result<()> {
        let (input, output) = (self.input, self.output());
        examples.check_inputs(input)?;
        if self.loss.classifies() {
            let (last, has_masks) = (self.graph.last(), examples.has_masks());
            ensure!(Model: !has_masks || self.segments(), "the examples have masks, but {last} gives {output:?}; expected a map of each class, as `unet` gives");
            ensure!(Data: has_masks || !self.segments(), "{last} gives maps of {output:?}, which need masks, but the examples have none; expected folders `images` and `masks`");
            ensure!(Data: has_masks || examples.labels.is_some(), "{} needs labels, but the examples have none", self.loss);
            ensure!(Settings: has_masks || self.loss != Loss::Dice, "the dice loss needs masks, but the examples have labels");
            return self.check_classes(examples.classes_needed());
        }
        ensure!(
            Model: examples.has_targets() || output == input,
            "{} gives {output:?}, but an autoencoder must give its input's shape, {input:?}", self.graph.last()
        );
        examples.check_targets(output)
    }

    /// The shape of the targets that its loss reads from these examples, if it reads any.
    pub(crate) fn target_shape(&self, examples: &Examples) -> Option<Shape> {
        (self.loss == Loss::SquaredError && examples.has_targets()).then(|| self.output())
    }

    /// Refuses an output that is not a score for each of `classes`.
    pub(crate) fn check_classes(&self, classes: usize) -> Result<()> {
        let last = self.graph.last();
        ensure!(
            Model: self.class_count().max(last.to[0]) >= classes,
            "{last} gives {:?}, but {} needs a score for each of {classes} classes", last.to, self.loss
        );
        ensure!(Model: !self.segments() || last.to[0] <= 255, "{last} gives {:?}, but a mask has at most 255 classes", last.to);
        Ok(())
    }

    /// The last layer that has weights, or each of the linear layers whose sum is the output.
    pub(crate) fn heads(&self) -> Vec<&Node> {
        let (graph, last) = (&self.graph, self.graph.last());
        let linear =
            |value| (value > 0).then(|| graph.maker(value)).filter(|node| matches!(node.kind, Kind::Linear(_)));
        let terms = last.reads().map(linear).collect::<Option<_>>().filter(|_| matches!(last.kind, Kind::Sum { .. }));
        terms.unwrap_or_else(|| Vec::from_iter(graph.nodes.iter().rfind(|node| !node.parameters.is_empty())))
    }

    fn named<'a>(&'a mut self, name: &'a str) -> Result<impl Iterator<Item = &'a mut Node>> {
        let is_named = move |node: &Node| {
            node.name.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        if !self.graph.nodes.iter().any(is_named) {
            let learned = self.graph.nodes.iter().filter(|node| !node.parameters.is_empty());
            let mut known: Vec<_> = learned.filter_map(|node| node.name.split('.').next()).collect();
            known.dedup();
            return Err(error!(Settings, "no layer is named {name:?}; the model has {}", known.join(", ")));
        }
        Ok(self.graph.nodes.iter_mut().filter(move |node| is_named(node)))
    }
}
