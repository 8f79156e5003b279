//! The typed `run` methods: for each operation, which argument fills which slots.

use super::attention::{AttentionInputs, INPUT_SLOTS};
use super::{AnyPlan, Bind, Launch, Operands, PackedFilter, Plan};
use crate::op::attention::slot as attention;
use crate::op::{
    self, batch_norm, conv, dropout, gather, lrn, map, matmul, optimizer, pointwise, pool, reduce, softmax,
};
use crate::{Result, Tensor, View, ViewMut};

/// Defines a pair of run methods. [`Bind`] says what each type of argument makes of its slots.
macro_rules! runs {
    ($(#[$doc:meta])* $name:ident::$run:ident, $run_with:ident($($operand:ident: $type:ty = $slots:expr),+ $(,)?)) => {
        impl Plan<op::$name> {
            $(#[$doc])*
            pub fn $run(&self, $($operand: $type),+) -> Result<()> {
                self.$run_with(Launch::on(self.device().stream()), $($operand),+)
            }

            #[doc = concat!("As `", stringify!($run), "`, on a chosen stream or with the caller's workspace.")]
            pub fn $run_with(&self, launch: Launch<'_>, $($operand: $type),+) -> Result<()> {
                let mut operands = Operands::of(self.spec());
                $($operand.bind(&$slots, &mut operands)?;)+
                self.launch(launch, &operands)
            }
        }
    };
}

/// Defines `run`, `run_with` and the conversion to an [`AnyPlan`].
macro_rules! signature {
    ($name:ident($($operand:ident: $type:ty = $slots:expr),+ $(,)?)) => {
        runs! {
            /// Runs on the device's default stream.
            $name::run, run_with($($operand: $type = $slots),+)
        }

        impl From<Plan<op::$name>> for AnyPlan {
            fn from(plan: Plan<op::$name>) -> Self {
                Self::new(plan, &[$(&$slots),+], false)
            }
        }
    };
}

/// Defines `run_in_place`, `run_in_place_with` and `into_in_place`. One argument fills an input and then an output.
macro_rules! in_place {
    ($(#[$doc:meta])* $name:ident($($operand:ident: $type:ty = $slots:expr),+ $(,)?)) => {
        runs! { $(#[$doc])* $name::run_in_place, run_in_place_with($($operand: $type = $slots),+) }

        impl Plan<op::$name> {
            /// As an [`AnyPlan`] that takes the operands of `run_in_place`.
            pub fn into_in_place(self) -> AnyPlan {
                AnyPlan::new(self, &[$(&$slots),+], true)
            }
        }
    };
}

/// Defines `pack`, for operations with one constant operand.
macro_rules! packs {
    ($($name:ident($operand:ident)),*) => {$(
        impl Plan<op::$name> {
            /// Puts weights that will not change into this plan's form, once, so that runs need not.
            ///
            /// Plan with [`PlanOptions::packed_filter`](crate::PlanOptions::packed_filter) for the best choice.
            pub fn pack(&self, $operand: Tensor) -> Result<PackedFilter> {
                Ok(self.core.pack(self.spec().constants(), vec![$operand])?.remove(0))
            }
        }
    )*};
}

packs!(ConvForward(filter), ConvFused(filter), ConvBackwardData(filter), ConvThen(filter), MatMul(b), MatMulThen(b));

signature! {
    ActivationForward(x: View<'_> = [map::slot::A], y: ViewMut<'_> = [map::slot::OUT])
}
in_place! {
    /// Replaces `x` with the result.
    ActivationForward(x: ViewMut<'_> = [map::slot::A, map::slot::OUT])
}

signature! {
    ActivationBackward(at: View<'_> = [map::slot::B], dy: View<'_> = [map::slot::A], dx: ViewMut<'_> = [map::slot::OUT])
}
in_place! {
    /// Replaces `dy` with the result.
    ActivationBackward(at: View<'_> = [map::slot::B], dy: ViewMut<'_> = [map::slot::A, map::slot::OUT])
}

signature! {
    AttentionForward(
        inputs: &AttentionInputs<'_> = INPUT_SLOTS,
        out: ViewMut<'_> = [attention::OUT],
        statistics: Option<ViewMut<'_>> = [attention::STATISTICS],
    )
}

signature! {
    AttentionBackward(
        inputs: &AttentionInputs<'_> = INPUT_SLOTS,
        out: View<'_> = [attention::OUT],
        dout: View<'_> = [attention::DOUT],
        statistics: View<'_> = [attention::STATISTICS],
        dq: ViewMut<'_> = [attention::DQ],
        dk: ViewMut<'_> = [attention::DK],
        dv: ViewMut<'_> = [attention::DV],
        dbias: Option<ViewMut<'_>> = [attention::DBIAS],
    )
}

signature! {
    BatchNormTraining(
        x: View<'_> = [batch_norm::slot::X],
        scale: View<'_> = [batch_norm::slot::SCALE],
        bias: View<'_> = [batch_norm::slot::BIAS],
        residual: Option<View<'_>> = [batch_norm::slot::RESIDUAL],
        y: ViewMut<'_> = [batch_norm::slot::OUT],
        saved: Option<(ViewMut<'_>, ViewMut<'_>)> = [batch_norm::slot::MEAN, batch_norm::slot::SPREAD],
        running: Option<(ViewMut<'_>, ViewMut<'_>)> =
            [batch_norm::slot::RUNNING_MEAN, batch_norm::slot::RUNNING_VARIANCE],
    )
}

signature! {
    BatchNormInference(
        x: View<'_> = [batch_norm::slot::X],
        scale: View<'_> = [batch_norm::slot::SCALE],
        bias: View<'_> = [batch_norm::slot::BIAS],
        statistics: (View<'_>, View<'_>) = [batch_norm::slot::MEAN, batch_norm::slot::SPREAD],
        residual: Option<View<'_>> = [batch_norm::slot::RESIDUAL],
        y: ViewMut<'_> = [batch_norm::slot::OUT],
    )
}

signature! {
    BatchNormBackward(
        inputs: (View<'_>, View<'_>) = [batch_norm::slot::X, batch_norm::slot::DY],
        scale: View<'_> = [batch_norm::slot::SCALE],
        statistics: (View<'_>, View<'_>) = [batch_norm::slot::MEAN, batch_norm::slot::SPREAD],
        bias: Option<View<'_>> = [batch_norm::slot::BIAS],
        y: Option<View<'_>> = [batch_norm::slot::Y],
        dx: ViewMut<'_> = [batch_norm::slot::OUT],
        dparameters: (ViewMut<'_>, ViewMut<'_>) = [batch_norm::slot::DSCALE, batch_norm::slot::DBIAS],
        dresidual: Option<ViewMut<'_>> = [batch_norm::slot::RESIDUAL],
    )
}

signature! {
    ConvForward(x: View<'_> = [conv::slot::X], w: View<'_> = [conv::slot::W], y: ViewMut<'_> = [conv::slot::Y])
}

signature! {
    ConvFused(
        x: View<'_> = [conv::slot::X],
        w: View<'_> = [conv::slot::W],
        bias: Option<View<'_>> = [conv::slot::BIAS],
        residual: Option<View<'_>> = [conv::slot::RESIDUAL],
        y: ViewMut<'_> = [conv::slot::Y],
    )
}

signature! {
    ConvBackwardData(dy: View<'_> = [conv::slot::Y], w: View<'_> = [conv::slot::W], dx: ViewMut<'_> = [conv::slot::X])
}

signature! {
    ConvBackwardFilter(x: View<'_> = [conv::slot::X], dy: View<'_> = [conv::slot::Y], dw: ViewMut<'_> = [conv::slot::W])
}

signature! {
    CtcLoss(
        logits_and_lengths: (View<'_>, View<'_>) = [op::ctc::slot::LOGITS, op::ctc::slot::LENGTHS],
        labels_and_lengths: (View<'_>, View<'_>) = [op::ctc::slot::LABELS, op::ctc::slot::LABEL_LENGTHS],
        loss: ViewMut<'_> = [op::ctc::slot::LOSS],
        gradient: Option<ViewMut<'_>> = [op::ctc::slot::GRADIENT],
    )
}

signature! {
    Dropout(
        x: View<'_> = [dropout::slot::X],
        state: ViewMut<'_> = [dropout::slot::STATE],
        y: ViewMut<'_> = [dropout::slot::Y],
        mask: ViewMut<'_> = [dropout::slot::MASK],
    )
}

signature! {
    Gather(
        table: View<'_> = [gather::slot::TABLE],
        indices: View<'_> = [gather::slot::INDICES],
        start: Option<View<'_>> = [gather::slot::START],
        out: ViewMut<'_> = [gather::slot::OUT],
    )
}

signature! {
    AffineGrid(theta: View<'_> = [op::grid_sample::slot::X], grid: ViewMut<'_> = [op::grid_sample::slot::GRID])
}

signature! {
    AffineGridBackward(
        dgrid: View<'_> = [op::grid_sample::slot::GRID],
        dtheta: ViewMut<'_> = [op::grid_sample::slot::X],
    )
}

signature! {
    GridSampleForward(
        x: View<'_> = [op::grid_sample::slot::X],
        grid: View<'_> = [op::grid_sample::slot::GRID],
        y: ViewMut<'_> = [op::grid_sample::slot::Y],
    )
}

signature! {
    GridSampleBackward(
        x: View<'_> = [op::grid_sample::slot::X],
        grid: View<'_> = [op::grid_sample::slot::GRID],
        dy: View<'_> = [op::grid_sample::slot::Y],
        dx: ViewMut<'_> = [op::grid_sample::slot::DX],
        dgrid: Option<ViewMut<'_>> = [op::grid_sample::slot::DGRID],
    )
}

signature! {
    LrnForward(x: View<'_> = [lrn::slot::X], y: ViewMut<'_> = [lrn::slot::OUT])
}

signature! {
    LrnBackward(x: View<'_> = [lrn::slot::X], dy: View<'_> = [lrn::slot::DY], dx: ViewMut<'_> = [lrn::slot::OUT])
}

signature! {
    Fill(out: ViewMut<'_> = [map::slot::OUT])
}

signature! {
    Convert(x: View<'_> = [map::slot::A], y: ViewMut<'_> = [map::slot::OUT])
}

signature! {
    Unary(x: View<'_> = [map::slot::A], y: ViewMut<'_> = [map::slot::OUT])
}
in_place! {
    /// Replaces `x` with the result.
    Unary(x: ViewMut<'_> = [map::slot::A, map::slot::OUT])
}

signature! {
    Binary(a: View<'_> = [map::slot::A], b: View<'_> = [map::slot::B], out: ViewMut<'_> = [map::slot::OUT])
}
in_place! {
    /// Replaces `a` with the result.
    Binary(a: ViewMut<'_> = [map::slot::A, map::slot::OUT], b: View<'_> = [map::slot::B])
}

signature! {
    MatMul(a: View<'_> = [matmul::slot::A], b: View<'_> = [matmul::slot::B], c: ViewMut<'_> = [matmul::slot::C])
}

signature! {
    NormForward(
        x: View<'_> = [op::norm::slot::X],
        residual: Option<View<'_>> = [op::norm::slot::RESIDUAL],
        parameters: (Option<View<'_>>, Option<View<'_>>) = [op::norm::slot::SCALE, op::norm::slot::BIAS],
        y: ViewMut<'_> = [op::norm::slot::OUT],
        sum: Option<ViewMut<'_>> = [op::norm::slot::SUM],
        saved: Option<(ViewMut<'_>, ViewMut<'_>)> = [op::norm::slot::MEAN, op::norm::slot::INVERSE],
    )
}

signature! {
    NormThen(
        x: View<'_> = [op::norm::slot::X],
        residual: Option<View<'_>> = [op::norm::slot::RESIDUAL],
        parameters: (Option<View<'_>>, Option<View<'_>>) = [op::norm::slot::SCALE, op::norm::slot::BIAS],
        inputs: &[View<'_>] = [pointwise::slot::INPUTS],
        scalars: &[f64] = [pointwise::slot::INPUTS],
        y: ViewMut<'_> = [op::norm::slot::OUT],
        sum: Option<ViewMut<'_>> = [op::norm::slot::SUM],
        saved: Option<(ViewMut<'_>, ViewMut<'_>)> = [op::norm::slot::MEAN, op::norm::slot::INVERSE],
    )
}

signature! {
    NormBackward(
        inputs: (View<'_>, View<'_>) = [op::norm::slot::X, op::norm::slot::DY],
        scale: Option<View<'_>> = [op::norm::slot::SCALE],
        statistics: (View<'_>, View<'_>) = [op::norm::slot::MEAN, op::norm::slot::INVERSE],
        dx: ViewMut<'_> = [op::norm::slot::OUT],
        dparameters: (Option<ViewMut<'_>>, Option<ViewMut<'_>>) = [op::norm::slot::DSCALE, op::norm::slot::DBIAS],
    )
}

signature! {
    OptimizerStep(
        schedule: View<'_> = [optimizer::slot::SCHEDULE],
        gradient: View<'_> = [optimizer::slot::GRADIENT],
        weights: ViewMut<'_> = [optimizer::slot::WEIGHTS],
        state: Option<ViewMut<'_>> = [optimizer::slot::STATE],
        copy: Option<ViewMut<'_>> = [optimizer::slot::COPY],
    )
}

signature! {
    PoolForward(x: View<'_> = [pool::slot::X], y: ViewMut<'_> = [pool::slot::Y])
}

signature! {
    PoolBackward(x: View<'_> = [pool::slot::GUIDE], dy: View<'_> = [pool::slot::Y], dx: ViewMut<'_> = [pool::slot::X])
}

signature! {
    PoolWithIndices(
        x: View<'_> = [pool::slot::X],
        y: ViewMut<'_> = [pool::slot::Y],
        indices: ViewMut<'_> = [pool::slot::GUIDE],
    )
}

signature! {
    Unpool(y: View<'_> = [pool::slot::Y], indices: View<'_> = [pool::slot::GUIDE], x: ViewMut<'_> = [pool::slot::X])
}

signature! {
    PoolSelect(x: View<'_> = [pool::slot::X], indices: View<'_> = [pool::slot::GUIDE], y: ViewMut<'_> = [pool::slot::Y])
}

signature! {
    Reduce(x: View<'_> = [reduce::slot::X], y: ViewMut<'_> = [reduce::slot::Y])
}

signature! {
    Dot(x: View<'_> = [reduce::slot::X], factors: View<'_> = [reduce::slot::FACTORS], y: ViewMut<'_> = [reduce::slot::Y])
}

packs!(RnnInference(weights));

signature! {
    RnnInference(
        x: View<'_> = [op::rnn::slot::X],
        weights: View<'_> = [op::rnn::slot::WEIGHTS],
        lengths: Option<View<'_>> = [op::rnn::slot::LENGTHS],
        initial: (Option<View<'_>>, Option<View<'_>>) = op::rnn::slot::INITIAL,
        y: ViewMut<'_> = [op::rnn::slot::Y],
        last: (Option<ViewMut<'_>>, Option<ViewMut<'_>>) = op::rnn::slot::LAST,
    )
}

signature! {
    RnnTraining(
        x: View<'_> = [op::rnn::slot::X],
        weights: View<'_> = [op::rnn::slot::WEIGHTS],
        lengths: Option<View<'_>> = [op::rnn::slot::LENGTHS],
        initial: (Option<View<'_>>, Option<View<'_>>) = op::rnn::slot::INITIAL,
        y: ViewMut<'_> = [op::rnn::slot::Y],
        last: (Option<ViewMut<'_>>, Option<ViewMut<'_>>) = op::rnn::slot::LAST,
        reserve: ViewMut<'_> = [op::rnn::slot::RESERVE],
        dropout_state: Option<ViewMut<'_>> = [op::rnn::slot::DROPOUT],
    )
}

signature! {
    RnnBackwardData(
        dy: View<'_> = [op::rnn::slot::Y],
        weights: View<'_> = [op::rnn::slot::WEIGHTS],
        lengths: Option<View<'_>> = [op::rnn::slot::LENGTHS],
        dlast: (Option<View<'_>>, Option<View<'_>>) = op::rnn::slot::LAST,
        dx: ViewMut<'_> = [op::rnn::slot::X],
        dinitial: (Option<ViewMut<'_>>, Option<ViewMut<'_>>) = op::rnn::slot::INITIAL,
        reserve: ViewMut<'_> = [op::rnn::slot::RESERVE],
    )
}

signature! {
    RnnBackwardWeights(reserve: View<'_> = [op::rnn::slot::RESERVE], dweights: ViewMut<'_> = [op::rnn::slot::WEIGHTS])
}

signature! {
    ResizeForward(x: View<'_> = [op::resize::slot::SOURCE], y: ViewMut<'_> = [op::resize::slot::OUT])
}

signature! {
    ResizeBackward(dy: View<'_> = [op::resize::slot::SOURCE], dx: ViewMut<'_> = [op::resize::slot::OUT])
}

signature! {
    SoftmaxForward(x: View<'_> = [softmax::slot::AT], y: ViewMut<'_> = [softmax::slot::OUT])
}
in_place! {
    /// Replaces `x` with the result.
    SoftmaxForward(x: ViewMut<'_> = [softmax::slot::AT, softmax::slot::OUT])
}

signature! {
    SoftmaxBackward(
        y: View<'_> = [softmax::slot::AT],
        dy: View<'_> = [softmax::slot::DY],
        dx: ViewMut<'_> = [softmax::slot::OUT],
    )
}

signature! {
    CrossEntropy(
        logits: View<'_> = [softmax::loss_slot::LOGITS],
        labels: View<'_> = [softmax::loss_slot::LABELS],
        loss: ViewMut<'_> = [softmax::loss_slot::LOSS],
        gradient: ViewMut<'_> = [softmax::loss_slot::GRADIENT],
    )
}

signature! {
    Upsample(x: View<'_> = [map::slot::A], y: ViewMut<'_> = [map::slot::OUT])
}

signature! {
    UpsampleBackward(dy: View<'_> = [reduce::slot::X], dx: ViewMut<'_> = [reduce::slot::Y])
}

signature! {
    Pointwise(
        inputs: &[View<'_>] = [pointwise::slot::INPUTS],
        scalars: &[f64] = [pointwise::slot::INPUTS],
        out: ViewMut<'_> = [map::slot::OUT],
    )
}
in_place! {
    /// Replaces input 0 with the result. `others` are the inputs from 1 on.
    Pointwise(
        first: ViewMut<'_> = [pointwise::slot::INPUTS, map::slot::OUT],
        others: &[View<'_>] = [pointwise::slot::INPUTS + 1],
        scalars: &[f64] = [pointwise::slot::INPUTS],
    )
}

signature! {
    BatchNormThen(
        x: View<'_> = [batch_norm::slot::X],
        scale: View<'_> = [batch_norm::slot::SCALE],
        bias: View<'_> = [batch_norm::slot::BIAS],
        statistics: (View<'_>, View<'_>) = [batch_norm::slot::MEAN, batch_norm::slot::SPREAD],
        inputs: &[View<'_>] = [pointwise::slot::INPUTS],
        scalars: &[f64] = [pointwise::slot::INPUTS],
        y: ViewMut<'_> = [batch_norm::slot::OUT],
    )
}

signature! {
    ConvThen(
        x: View<'_> = [conv::slot::X],
        w: View<'_> = [conv::slot::W],
        inputs: &[View<'_>] = [pointwise::slot::INPUTS],
        scalars: &[f64] = [pointwise::slot::INPUTS],
        y: ViewMut<'_> = [conv::slot::Y],
    )
}

signature! {
    MatMulThen(
        a: View<'_> = [matmul::slot::A],
        b: View<'_> = [matmul::slot::B],
        inputs: &[View<'_>] = [pointwise::slot::INPUTS],
        scalars: &[f64] = [pointwise::slot::INPUTS],
        c: ViewMut<'_> = [matmul::slot::C],
    )
}
