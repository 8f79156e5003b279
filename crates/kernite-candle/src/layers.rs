//! The convolution layers of `candle_nn`, which makes and holds their parameters, with Kernite's arithmetic.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig, VarBuilder};
use kernite::op::Conv;

use crate::batch_norm::BatchNorm;
use crate::conv::{conv, conv_transpose};

/// A layer, the functions that make it, and its forward pass from its input, weight, bias and settings.
macro_rules! layer {
    ($layer:ident($config:ident), $($make:ident),+: $forward:expr) => {
        #[doc = concat!("In place of [`candle_nn::", stringify!($layer), "`].")]
        #[derive(Clone, Debug)]
        pub struct $layer(candle_nn::$layer);

        impl $layer {
            /// A layer that shares these tensors.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                Self(candle_nn::$layer::new(weight, bias, config))
            }

            /// The settings.
            pub fn config(&self) -> &$config {
                self.0.config()
            }

            /// The filter.
            pub fn weight(&self) -> &Tensor {
                self.0.weight()
            }

            /// What is added to each channel of the result.
            pub fn bias(&self) -> Option<&Tensor> {
                self.0.bias()
            }
        }

        impl Module for $layer {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let forward: fn(&Tensor, &Tensor, Option<&Tensor>, &$config) -> Result<Tensor> = $forward;
                forward(x, self.weight(), self.bias(), self.config())
            }
        }

        $(
            #[doc = concat!("As [`candle_nn::conv::", stringify!($make), "`], with the same parameters.")]
            pub fn $make(
                in_channels: usize,
                out_channels: usize,
                kernel_size: usize,
                config: $config,
                vb: VarBuilder,
            ) -> Result<$layer> {
                candle_nn::conv::$make(in_channels, out_channels, kernel_size, config, vb).map($layer)
            }
        )+
    };
}

layer!(Conv1d(Conv1dConfig), conv1d, conv1d_no_bias: |x, w, bias, it| {
    conv(x, w, bias, &uniform::<1>(it.padding, it.stride, it.dilation).groups(it.groups))
});

layer!(Conv2d(Conv2dConfig), conv2d, conv2d_no_bias: |x, w, bias, it| {
    conv(x, w, bias, &uniform::<2>(it.padding, it.stride, it.dilation).groups(it.groups))
});

layer!(ConvTranspose1d(ConvTranspose1dConfig), conv_transpose1d, conv_transpose1d_no_bias: |x, w, bias, it| {
    conv_transpose(x, w, bias, &uniform::<1>(it.padding, it.stride, it.dilation).groups(it.groups), [it.output_padding])
});

layer!(ConvTranspose2d(ConvTranspose2dConfig), conv_transpose2d, conv_transpose2d_no_bias: |x, w, bias, it| {
    conv_transpose(x, w, bias, &uniform::<2>(it.padding, it.stride, it.dilation), [it.output_padding; 2])
});

fn uniform<const AXES: usize>(padding: usize, stride: usize, dilation: usize) -> Conv {
    Conv::new().padding([padding; AXES]).stride([stride; AXES]).dilation([dilation; AXES])
}

impl Conv2d {
    /// The one layer that does what this one and then `bn` do outside training.
    pub fn absorb_bn(&self, bn: &BatchNorm) -> Result<Self> {
        self.0.absorb_bn(&bn.to_candle()?).map(Self)
    }
}
