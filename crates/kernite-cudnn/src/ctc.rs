//! The CTC loss. Class 0 is the blank, and an example that no path spells has a cost and a gradient of 0.

use std::ffi::c_int;

use kernite::op::{self, CtcLoss, Expression, Pointwise};
use kernite::{DType, DeviceKind, Plan, TensorDesc};

use crate::ffi::{Data, In, Ints, Out, Owned, at_least, flag, lifecycle, store, variant};
use crate::handle::Handle;
use crate::operands::{Operand, Workspace};
use crate::shape::{Shape, dtype};
use crate::status::{Result, Status, guard, require};

const PLAIN: (f64, f64) = (1.0, 0.0);

/// What the setters without a `maxLabelLength` allow.
const USUAL_LONGEST: c_int = 256;

/// Labels on the host are given room in steps of this, so that batches share plans.
const LABEL_STEP: usize = 16;

#[derive(Clone, Copy)]
pub struct Ctc {
    compute_type: c_int,
    /// 1 if the input is yet to go through a softmax.
    normalisation: c_int,
    gradient_mode: c_int,
    longest: c_int,
}

impl Default for Ctc {
    fn default() -> Self {
        Self { compute_type: 0, normalisation: 0, gradient_mode: 0, longest: USUAL_LONGEST }
    }
}

impl Owned<Ctc> {
    fn configure(self, compute_type: c_int, normalisation: c_int, gradient_mode: c_int, longest: c_int) -> Result {
        let computed = dtype("compType", compute_type)?;
        require!(NOT_SUPPORTED: computed.is_float(), "compType is {computed}; expected float or double");
        flag("normMode", normalisation).and(flag("the gradient mode", gradient_mode))?;
        at_least("maxLabelLength", longest, 0)?;
        self.set(Ctc { compute_type, normalisation, gradient_mode, longest })
    }
}

impl In<Ctc> {
    fn held(&self) -> Result<&Ctc> {
        self.get("the CTC loss descriptor")
    }

    fn report(&self, [data_type, normalisation, gradient_mode, longest]: [Out<c_int>; 4]) -> Result {
        let held = self.held()?;
        store!(
            data_type = held.compute_type,
            normalisation = held.normalisation,
            gradient_mode = held.gradient_mode,
            longest = held.longest
        )
    }
}

struct Problem<'a> {
    handle: &'a Handle,
    probabilities: TensorDesc,
    gradient: Option<TensorDesc>,
    /// Whether the input has been through its softmax, so that its logarithms must serve as logits.
    is_normalised: bool,
    batch: usize,
}

impl<'a> Problem<'a> {
    fn new(
        handle: &'a In<Handle>,
        ctc: &In<Ctc>,
        algorithm: c_int,
        input: &In<Shape>,
        gradient: Option<&In<Shape>>,
    ) -> Result<Self> {
        let (handle, probabilities) = (handle.open()?, *input.desc("probs")?);
        variant("algo", algorithm, 2)?;
        require!(
            probabilities.rank() == 3,
            "probs has sizes {:?}; expected [steps, batch, classes]",
            probabilities.sizes()
        );
        let gradient = gradient.map(|gradient| gradient.desc("gradients").copied()).transpose()?;
        Ok(Self {
            handle,
            probabilities,
            gradient,
            is_normalised: ctc.held()?.normalisation == 0,
            batch: probabilities.sizes()[1],
        })
    }

    /// Checks the lengths of the labels, and gives their sum and the greatest.
    fn measure(&self, counts: &Ints) -> Result<[usize; 2]> {
        counts.get("labelLengths", self.batch)?.iter().try_fold([0, 0], |[total, longest], &count| {
            let count = at_least("one of labelLengths", count, 0)?;
            Ok([total + count, longest.max(count)])
        })
    }

    /// For so many labels in all, of which no example has more than `longest`.
    fn plan(&self, labels: usize, longest: usize) -> Result<Plan<CtcLoss>> {
        let logits = if self.is_normalised { self.probabilities.contiguous() } else { self.probabilities };
        self.handle.plan(&(logits, self.gradient, labels.max(1), longest), |&(logits, gradient, labels, longest)| {
            let (each, labels) =
                (TensorDesc::new(DType::I32, &logits.sizes()[1..2])?, TensorDesc::new(DType::I32, &[labels])?);
            let loss = op::Ctc::new().concatenated(longest).zero_infinity(true).loss(&logits, &each, &labels, &each)?;
            Ok(gradient.iter().try_fold(loss, CtcLoss::with_gradient)?)
        })
    }

    /// The plan for labels on the host, and the room that they get.
    fn plan_for_host(&self, longest: usize) -> Result<(Plan<CtcLoss>, usize)> {
        let longest = longest.max(1).next_multiple_of(LABEL_STEP);
        Ok((self.plan(self.batch * longest, longest)?, (self.batch * longest).max(1)))
    }

    /// The bytes of a workspace that also holds arrays of these `lengths` from the host.
    fn workspace(&self, plan: &Plan<CtcLoss>, lengths: &[usize]) -> usize {
        let logarithms = self.is_normalised.then(|| self.probabilities.contiguous().span_bytes());
        let parts = lengths.iter().map(|len| len * size_of::<c_int>()).chain(logarithms);
        plan.workspace_size() + parts.map(Workspace::room).sum::<usize>()
    }

    fn run(
        &self,
        plan: &Plan<CtcLoss>,
        [labels, counts, lengths]: [Operand; 3],
        [input, costs, gradient]: [Data; 3],
        mut workspace: Workspace,
    ) -> Result {
        let mut logits = Operand::new("probs", &self.probabilities, input)?;
        let costs = Operand::new("costs", &TensorDesc::new(logits.desc.dtype().accumulator(), &[self.batch])?, costs)?;
        let gradient = self.gradient.map(|desc| Operand::new("gradients", &desc, gradient)).transpose()?;
        if self.is_normalised {
            let (input, logarithms) = (logits, workspace.take("the logarithms", &logits.desc.contiguous())?);
            let plan = self.handle.plan(&input.desc, |desc| {
                Ok(Pointwise::new(&Expression::input(0).ln(), &[*desc], &desc.contiguous())?)
            })?;
            self.handle.run(|io| {
                Ok(plan.run_with(io.launch(), &[io.input(&input)?], &[], io.output(&logarithms, PLAIN)?)?)
            })?;
            logits = logarithms;
        }
        self.handle.run(|io| {
            let (logits, labels) =
                ((io.input(&logits)?, io.input(&lengths)?), (io.input(&labels)?, io.input(&counts)?));
            let (costs, gradient) = (io.output(&costs, PLAIN)?, gradient.map(|it| io.output(&it, PLAIN)).transpose()?);
            Ok(plan.run_with(io.launch_in(workspace, plan.workspace_size())?, logits, labels, costs, gradient)?)
        })
    }
}

lifecycle!(Ctc: cudnnCreateCTCLossDescriptor, cudnnDestroyCTCLossDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnSetCTCLossDescriptor(ctc: Owned<Ctc>, data_type: c_int) -> Status {
    guard(|| ctc.configure(data_type, 0, 0, USUAL_LONGEST))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetCTCLossDescriptorEx(ctc: Owned<Ctc>, data_type: c_int, norm: c_int, gradient: c_int) -> Status {
    guard(|| ctc.configure(data_type, norm, gradient, USUAL_LONGEST))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetCTCLossDescriptor_v8(
    ctc: Owned<Ctc>,
    data_type: c_int,
    norm: c_int,
    gradient: c_int,
    longest: c_int,
) -> Status {
    guard(|| ctc.configure(data_type, norm, gradient, longest))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetCTCLossDescriptor_v9(
    ctc: Owned<Ctc>,
    data_type: c_int,
    norm: c_int,
    gradient: c_int,
    longest: c_int,
) -> Status {
    guard(|| ctc.configure(data_type, norm, gradient, longest))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCTCLossDescriptor(ctc: In<Ctc>, data_type: Out<c_int>) -> Status {
    guard(|| store!(data_type = ctc.held()?.compute_type))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCTCLossDescriptorEx(
    ctc: In<Ctc>,
    data_type: Out<c_int>,
    norm: Out<c_int>,
    gradient: Out<c_int>,
) -> Status {
    guard(|| {
        let held = ctc.held()?;
        store!(data_type = held.compute_type, norm = held.normalisation, gradient = held.gradient_mode)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCTCLossDescriptor_v8(
    ctc: In<Ctc>,
    data_type: Out<c_int>,
    norm: Out<c_int>,
    gradient: Out<c_int>,
    longest: Out<c_int>,
) -> Status {
    guard(|| ctc.report([data_type, norm, gradient, longest]))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCTCLossDescriptor_v9(
    ctc: In<Ctc>,
    data_type: Out<c_int>,
    norm: Out<c_int>,
    gradient: Out<c_int>,
    longest: Out<c_int>,
) -> Status {
    guard(|| ctc.report([data_type, norm, gradient, longest]))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCTCLossWorkspaceSize(
    handle: In<Handle>,
    input_desc: In<Shape>,
    gradient_desc: In<Shape>,
    _labels: Ints,
    counts: Ints,
    _lengths: Ints,
    algorithm: c_int,
    ctc: In<Ctc>,
    size: Out<usize>,
) -> Status {
    guard(|| {
        let problem =
            Problem::new(&handle, &ctc, algorithm, &input_desc, gradient_desc.optional().map(|_| &gradient_desc))?;
        let (plan, room) = problem.plan_for_host(problem.measure(&counts)?[1])?;
        store!(size = problem.workspace(&plan, &[room, problem.batch, problem.batch]))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCTCLossWorkspaceSize_v8(
    handle: In<Handle>,
    algorithm: c_int,
    ctc: In<Ctc>,
    input_desc: In<Shape>,
    gradient_desc: In<Shape>,
    size: Out<usize>,
) -> Status {
    guard(|| {
        let problem =
            Problem::new(&handle, &ctc, algorithm, &input_desc, gradient_desc.optional().map(|_| &gradient_desc))?;
        let longest = ctc.held()?.longest as usize;
        store!(size = problem.workspace(&problem.plan(problem.batch * longest, longest)?, &[]))
    })
}

/// The labels and the lengths are on the host.
#[unsafe(no_mangle)]
extern "C" fn cudnnCTCLoss(
    handle: In<Handle>,
    input_desc: In<Shape>,
    input: Data,
    labels: Ints,
    counts: Ints,
    lengths: Ints,
    costs: Data,
    gradient_desc: In<Shape>,
    gradient: Data,
    algorithm: c_int,
    ctc: In<Ctc>,
    workspace: Data,
    workspace_size: usize,
) -> Status {
    guard(|| {
        let wanted = (!gradient.is_null()).then_some(&gradient_desc);
        let problem @ Problem { handle, batch, .. } = Problem::new(&handle, &ctc, algorithm, &input_desc, wanted)?;
        let ([total, longest], lengths) = (problem.measure(&counts)?, lengths.get("inputLengths", batch)?);
        let ((plan, room), [steps, classes]) =
            (problem.plan_for_host(longest)?, [0, 2].map(|axis| problem.probabilities.sizes()[axis]));
        // A card could only answer these with NaN.
        for (example, &length) in lengths.iter().enumerate() {
            require!(
                length >= 0 && length as usize <= steps,
                "inputLengths[{example}] is {length}; expected 0 to {steps}"
            );
        }
        let mut labels = if total == 0 { Vec::new() } else { labels.get("labels", total)?.to_vec() };
        for (index, &label) in labels.iter().enumerate() {
            require!(
                label > 0 && (label as usize) < classes,
                "labels[{index}] is {label}; expected 1 to {}",
                classes - 1
            );
        }
        let mut workspace = Workspace { data: workspace, bytes: workspace_size };
        workspace.require("the workspace", Workspace::room(room * size_of::<c_int>()))?;
        labels.resize(room, 0);
        let each =
            [("labels", &labels[..]), ("labelLengths", counts.get("labelLengths", batch)?), ("inputLengths", lengths)];
        let [labels, counts, lengths] = each.map(|(name, values)| handle.upload(&mut workspace, name, values));
        problem.run(&plan, [labels?, counts?, lengths?], [input, costs, gradient], workspace)
    })
}

/// The labels and the lengths are on the device, so a CUDA graph can capture it.
#[unsafe(no_mangle)]
extern "C" fn cudnnCTCLoss_v8(
    handle: In<Handle>,
    algorithm: c_int,
    ctc: In<Ctc>,
    input_desc: In<Shape>,
    input: Data,
    labels: Data,
    counts: Ints,
    lengths: Data,
    costs: Data,
    gradient_desc: In<Shape>,
    gradient: Data,
    workspace_size: usize,
    workspace: Data,
) -> Status {
    guard(|| {
        let problem =
            Problem::new(&handle, &ctc, algorithm, &input_desc, (!gradient.is_null()).then_some(&gradient_desc))?;
        let (batch, longest) = (problem.batch, ctc.held()?.longest as usize);
        // A card reads only the labels that the lengths name. Elsewhere those lengths are in the host's memory.
        let total = if problem.handle.device.kind() == DeviceKind::Cuda {
            batch * longest
        } else {
            problem.measure(&counts)?[0]
        };
        // With no label at all, any number stands in for the one that is never read.
        let labels = if total == 0 { lengths } else { labels };
        let each = [
            ("labels", total.max(1), labels),
            ("labelLengths", batch, counts.data()),
            ("inputLengths", batch, lengths),
        ];
        let [labels, counts, lengths] =
            each.map(|(name, len, data)| Operand::new(name, &TensorDesc::new(DType::I32, &[len])?, data));
        let workspace = Workspace { data: workspace, bytes: workspace_size };
        problem.run(&problem.plan(total, longest)?, [labels?, counts?, lengths?], [input, costs, gradient], workspace)
    })
}
