//! The rest of cuDNN's symbols. Were they missing, a preloaded process would hand our handles to NVIDIA's code.

use crate::status::{Status, failure, report};

/// In C's calling convention the caller removes its arguments, so one signature serves all.
macro_rules! not_implemented {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            report(stringify!($name), failure!(NOT_SUPPORTED, "Kernite does not implement this function"))
        }
    )*};
}

// No engine has the note that would have clients build CUDA graphs this way. They capture the stream instead.
not_implemented!(cudnnBackendPopulateCudaGraph cudnnBackendUpdateCudaGraph);

// A private hook of NVIDIA's recurrent networks.
not_implemented!(cudnnGetRNNDropoutLocationsInternal);

// Attention.
not_implemented! {
    cudnnCreateAttnDescriptor cudnnCreateSeqDataDescriptor cudnnDestroyAttnDescriptor cudnnDestroySeqDataDescriptor
    cudnnGetAttnDescriptor cudnnGetMultiHeadAttnBuffers cudnnGetMultiHeadAttnWeights cudnnGetSeqDataDescriptor
    cudnnMultiHeadAttnBackwardData cudnnMultiHeadAttnBackwardWeights cudnnMultiHeadAttnForward cudnnSetAttnDescriptor
    cudnnSetSeqDataDescriptor
}

// Fused-operation plans.
not_implemented! {
    cudnnCreateFusedOpsConstParamPack cudnnCreateFusedOpsPlan cudnnCreateFusedOpsVariantParamPack
    cudnnDestroyFusedOpsConstParamPack cudnnDestroyFusedOpsPlan cudnnDestroyFusedOpsVariantParamPack
    cudnnFusedOpsExecute cudnnGetFusedOpsConstParamPackAttribute cudnnGetFusedOpsVariantParamPackAttribute
    cudnnMakeFusedOpsPlan cudnnSetFusedOpsConstParamPackAttribute cudnnSetFusedOpsVariantParamPackAttribute
}

// Divisive normalisation.
not_implemented!(cudnnDivisiveNormalizationBackward cudnnDivisiveNormalizationForward);

// Padding, folding and reordering transforms.
not_implemented! {
    cudnnCreateTensorTransformDescriptor cudnnDestroyTensorTransformDescriptor cudnnGetFoldedConvBackwardDataDescriptors
    cudnnGetTensorTransformDescriptor cudnnIm2Col cudnnInitTransformDest cudnnReorderFilterAndBias
    cudnnSetTensorTransformDescriptor cudnnTransformFilter cudnnTransformTensorEx
}

// Causal convolutions of long sequences.
not_implemented! {
    cudnnB2BCausalConv1dBackward cudnnB2BCausalConv1dForward cudnnCausalConv1dBackward cudnnCausalConv1dForward
    cudnnCausalConv1dNwhBackward cudnnCausalConv1dNwhForward cudnnFFTCausalConv1dBackward cudnnFFTCausalConv1dForward
    cudnnLongFFTCausalConv1dBackward cudnnLongFFTCausalConv1dForward cudnnLongFFTCausalConv1dGetBufferSizes
}

// Graph neural networks.
not_implemented! {
    cudnnGnnAggHgBasisPostBackward cudnnGnnAggHgBasisPostForward cudnnGnnAggSimpleBackward cudnnGnnAggSimpleForward
    cudnnGnnMhaGatBackward cudnnGnnMhaGatForward cudnnGnnMhaGatV2Backward cudnnGnnMhaGatV2Forward
    cudnnGnnMhaSimpleBackward cudnnGnnMhaSimpleForward
}

// NVIDIA's private hooks.
not_implemented!(cudnnGetBackdoor cudnnSetBackdoor cudnnSetBackdoorEx);
