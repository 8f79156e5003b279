//! The networks that go by name. timm's families have its names for their layers, and take its arguments.

mod arguments;
pub mod classic;
mod convnext;
mod efficientnet;
mod inverted_residual;
mod mobilenet;
mod resnet;
mod vit;

use serde_json::{Map, Value};

pub use self::arguments::Fields;

use self::arguments::Arguments;
use crate::Result;
use crate::layer::Layer;

/// For messages.
pub const FAMILIES: &str = "a ResNet, ResNeXt, MobileNetV2 or V3, EfficientNet, ConvNeXt, ViT or DeiT by timm's name, \
    such as resnet18 or convnext_tiny";

/// What timm builds a model from.
#[derive(Clone, Debug)]
pub(crate) struct Architecture {
    pub name: String,
    /// Without those that say the size of the input and the number of classes.
    pub arguments: Map<String, Value>,
}

pub struct Network {
    pub layers: Vec<Layer>,
    /// The side of its pictures.
    pub side: usize,
    /// timm's `global_pool`.
    pub pool: String,
}

impl Architecture {
    /// Nothing, if no family has the name. Any argument that could change an answer is applied or refused.
    pub(super) fn network(&self) -> Result<Option<Network>> {
        let mut arguments = Arguments::new(self.arguments.clone());
        for family in [resnet::layers, mobilenet::layers, efficientnet::layers, convnext::layers, vit::layers] {
            if let Some(layers) = family(&self.name, &mut arguments)? {
                return Ok(Some(Network { layers, side: arguments.side, pool: arguments.pool }));
            }
        }
        Ok(None)
    }
}
