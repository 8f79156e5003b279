//! The passes. Lengths come from the data descriptor, as in cuDNN since 8.9.1, by way of the workspace.

use std::ffi::c_int;

use kernite::op::{self, RnnBackwardData, RnnBackwardWeights, RnnInference, RnnTraining};
use kernite::{DType, TensorDesc, View, ViewMut};

use super::data::{Batch, Sequences};
use super::descriptor::{Network, Settings};
use crate::ahead;
use crate::ffi::{Data, In, Out, flag};
use crate::handle::Handle;
use crate::operands::{Operand, Operands, Workspace};
use crate::shape::{Shape, same_type, with_rank};
use crate::status::{Result, Status, guard};

const PLAIN: (f64, f64) = (1.0, 0.0);

/// The hidden and the cell state at one end. Null means zeros, or not wanted.
struct States([Option<Operand>; 2]);

impl States {
    fn descs(&self) -> [Option<TensorDesc>; 2] {
        self.0.map(|state| state.map(|state| state.desc))
    }

    fn inputs<'a>(&self, io: &'a Operands<'_>) -> Result<(Option<View<'a>>, Option<View<'a>>)> {
        let [hidden, cell] = self.0.map(|state| state.map(|state| io.input(&state)).transpose());
        Ok((hidden?, cell?))
    }

    /// They may be those of the other end, which are read before anything is written.
    fn outputs<'a>(&self, io: &'a Operands<'_>) -> Result<(Option<ViewMut<'a>>, Option<ViewMut<'a>>)> {
        let [hidden, cell] = self.0.map(|state| state.map(|state| io.output_over(&state, PLAIN, &[])).transpose());
        Ok((hidden?, cell?))
    }
}

/// A network on a batch.
struct Problem<'a> {
    handle: &'a Handle,
    settings: &'a Settings,
    batch: &'a Batch,
    rnn: op::Rnn,
    x: TensorDesc,
    y: TensorDesc,
}

impl<'a> Problem<'a> {
    fn new(
        handle: &'a In<Handle>,
        network: &'a In<Network>,
        x: &'a In<Sequences>,
        y: Option<&In<Sequences>>,
    ) -> Result<Self> {
        let (handle, settings, batch) = (handle.open()?, network.settings()?, x.batch("xDesc")?);
        let (features, outputs) = ([settings.directions, settings.widths[0]], y.map(|y| y.batch("yDesc")).transpose()?);
        outputs.map_or(Ok(()), |y| y.follows(batch, features[0] * features[1]))?;
        let (x, y) = (batch.desc(&[batch.features])?, batch.desc(&features)?);
        same_type("xDesc", &x, settings.dtype)?;
        let lengths = TensorDesc::new(DType::I32, &[batch.lengths.len()])?;
        let rnn = match (batch.is_packed(), batch.is_ragged()) {
            (true, _) => settings.rnn.packed(&lengths, batch.steps),
            (false, true) => settings.rnn.lengths(&lengths).padding(outputs.map_or(0.0, |y| y.padding)),
            (false, false) => settings.rnn,
        };
        Ok(Self { handle, settings, batch, rnn, x, y })
    }

    fn states(&self, descs: [&In<Shape>; 2], given: [(&'static str, Data); 2]) -> Result<States> {
        let [hidden, cell] = [0, 1].map(|which| {
            let (name, data) = given[which];
            let is_given = !data.is_null() && self.settings.widths[which] > 0;
            is_given.then(|| Operand::new(name, &with_rank(descs[which].desc(name)?, 3)?, data)).transpose()
        });
        Ok(States([hidden?, cell?]))
    }

    fn between(&self, [initial, last]: [[Option<TensorDesc>; 2]; 2]) -> op::Rnn {
        self.rnn.initial(initial[0].as_ref(), initial[1].as_ref()).last(last[0].as_ref(), last[1].as_ref())
    }

    fn inference(&self, rnn: op::Rnn) -> Result<kernite::Plan<RnnInference>> {
        self.handle.plan(&rnn.inference(&self.x)?.with_output(&self.y)?, |operation| Ok(operation.clone()))
    }

    fn training(&self, rnn: op::Rnn) -> Result<kernite::Plan<RnnTraining>> {
        self.handle.plan(&rnn.training(&self.x)?.with_output(&self.y)?, |operation| Ok(operation.clone()))
    }

    fn backward_data(&self, rnn: op::Rnn) -> Result<kernite::Plan<RnnBackwardData>> {
        self.handle.gradient(&rnn.padding(0.0).backward_data(&self.x, &self.y)?.with_output(&self.x)?)
    }

    fn backward_weights(&self) -> Result<kernite::Plan<RnnBackwardWeights>> {
        self.handle.gradient(&self.rnn.padding(0.0).backward_weights(&self.x)?)
    }

    fn reserve(&self, data: Data, bytes: usize) -> Result<Operand> {
        let desc = *self.rnn.training(&self.x)?.reserve();
        Workspace { data, bytes }.require("the reserve space", desc.span_bytes())?;
        Operand::new("the reserve space", &desc, data)
    }

    /// The lengths on the device if they are needed, and what is left of the workspace.
    fn lengths(&self, mut workspace: Workspace) -> Result<(Option<Operand>, Workspace)> {
        let lengths =
            self.batch.is_ragged().then(|| self.handle.upload(&mut workspace, "the lengths", &self.batch.lengths));
        Ok((lengths.transpose()?, workspace))
    }
}

/// Either result may be null. Shorter sequences never need more reserve space, and can do with any workspace that holds
/// their lengths.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNTempSpaceSizes(
    handle: In<Handle>,
    network: In<Network>,
    mode: c_int,
    x: In<Sequences>,
    workspace: Out<usize>,
    reserve: Out<usize>,
) -> Status {
    guard(|| {
        let (problem, trains) = (Problem::new(&handle, &network, &x, None)?, flag("fwdMode", mode)?);
        let (&Settings { dtype, layers, directions, widths, .. }, batch) =
            (problem.settings, problem.batch.lengths.len());
        // With every state, as most callers have it, so that the passes find these plans.
        let [hidden, cell] =
            widths.map(|it| (it > 0).then(|| TensorDesc::new(dtype, &[layers * directions, batch, it])));
        let rnn = problem.between([[hidden.transpose()?, cell.transpose()?]; 2]);
        let (planned, reserved) = if trains {
            let backward =
                problem.backward_data(rnn)?.workspace_size().max(problem.backward_weights()?.workspace_size());
            (problem.training(rnn)?.workspace_size().max(backward), rnn.training(&problem.x)?.reserve().span_bytes())
        } else {
            (problem.inference(rnn)?.workspace_size(), 0)
        };
        workspace.write_if_wanted(planned + Workspace::room(batch * size_of::<c_int>()));
        reserve.write_if_wanted(reserved);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnRNNForward(
    handle: In<Handle>,
    network: In<Network>,
    mode: c_int,
    _device_lengths: Data,
    x_desc: In<Sequences>,
    x: Data,
    y_desc: In<Sequences>,
    y: Data,
    h_desc: In<Shape>,
    hx: Data,
    hy: Data,
    c_desc: In<Shape>,
    cx: Data,
    cy: Data,
    weights_size: usize,
    weights: Data,
    workspace_size: usize,
    workspace: Data,
    reserve_size: usize,
    reserve: Data,
) -> Status {
    guard(|| {
        let problem @ Problem { handle, settings, .. } = Problem::new(&handle, &network, &x_desc, Some(&y_desc))?;
        let (x, y) = (Operand::new("x", &problem.x, x)?, Operand::new("y", &problem.y, y)?);
        let initial = problem.states([&h_desc, &c_desc], [("hx", hx), ("cx", cx)])?;
        let last = problem.states([&h_desc, &c_desc], [("hy", hy), ("cy", cy)])?;
        let (rnn, weights) = (
            problem.between([initial.descs(), last.descs()]),
            settings.weights("the weight space", weights, weights_size)?,
        );
        let workspace = Workspace { data: workspace, bytes: workspace_size };
        if !flag("fwdMode", mode)? {
            let (plan, (lengths, workspace)) = (problem.inference(rnn)?, problem.lengths(workspace)?);
            return handle.run(|io| {
                let (x, weights, lengths) =
                    (io.input(&x)?, io.input(&weights)?, lengths.map(|it| io.input(&it)).transpose()?);
                let (launch, initial) = (io.launch_in(workspace, plan.workspace_size())?, initial.inputs(io)?);
                Ok(plan.run_with(launch, x, weights, lengths, initial, io.output(&y, PLAIN)?, last.outputs(io)?)?)
            });
        }
        ahead::sign_of_training();
        let (reserve, state) =
            (problem.reserve(reserve, reserve_size)?, settings.dropout.map(|it| it.state()).transpose()?);
        let (plan, (lengths, workspace)) = (problem.training(rnn)?, problem.lengths(workspace)?);
        handle.run(|io| {
            let (x, weights, lengths) =
                (io.input(&x)?, io.input(&weights)?, lengths.map(|it| io.input(&it)).transpose()?);
            let (launch, initial) = (io.launch_in(workspace, plan.workspace_size())?, initial.inputs(io)?);
            let (y, reserve) = (io.output(&y, PLAIN)?, io.output(&reserve, PLAIN)?);
            let state = state.map(|state| io.output(&state, PLAIN)).transpose()?;
            Ok(plan.run_with(launch, x, weights, lengths, initial, y, last.outputs(io)?, reserve, state)?)
        })
    })
}

/// The reserve space holds all that it needs of the forward pass.
#[unsafe(no_mangle)]
extern "C" fn cudnnRNNBackwardData_v8(
    handle: In<Handle>,
    network: In<Network>,
    _device_lengths: Data,
    y_desc: In<Sequences>,
    _y: Data,
    dy: Data,
    x_desc: In<Sequences>,
    dx: Data,
    h_desc: In<Shape>,
    _hx: Data,
    dhy: Data,
    dhx: Data,
    c_desc: In<Shape>,
    _cx: Data,
    dcy: Data,
    dcx: Data,
    weights_size: usize,
    weights: Data,
    workspace_size: usize,
    workspace: Data,
    reserve_size: usize,
    reserve: Data,
) -> Status {
    guard(|| {
        let problem @ Problem { handle, settings, .. } = Problem::new(&handle, &network, &x_desc, Some(&y_desc))?;
        let (dx, dy) = (Operand::new("dx", &problem.x, dx)?, Operand::new("dy", &problem.y, dy)?);
        let initial = problem.states([&h_desc, &c_desc], [("dhx", dhx), ("dcx", dcx)])?;
        let last = problem.states([&h_desc, &c_desc], [("dhy", dhy), ("dcy", dcy)])?;
        let (weights, reserve) =
            (settings.weights("the weight space", weights, weights_size)?, problem.reserve(reserve, reserve_size)?);
        let plan = problem.backward_data(problem.between([initial.descs(), last.descs()]))?;
        let (lengths, workspace) = problem.lengths(Workspace { data: workspace, bytes: workspace_size })?;
        handle.run(|io| {
            let (dy, weights, lengths) =
                (io.input(&dy)?, io.input(&weights)?, lengths.map(|it| io.input(&it)).transpose()?);
            let (launch, last) = (io.launch_in(workspace, plan.workspace_size())?, last.inputs(io)?);
            let (dx, reserve) = (io.output(&dx, PLAIN)?, io.output(&reserve, PLAIN)?);
            Ok(plan.run_with(launch, dy, weights, lengths, last, dx, initial.outputs(io)?, reserve)?)
        })
    })
}

/// The reserve space holds all that it needs of both earlier passes.
#[unsafe(no_mangle)]
extern "C" fn cudnnRNNBackwardWeights_v8(
    handle: In<Handle>,
    network: In<Network>,
    mode: c_int,
    _device_lengths: Data,
    x_desc: In<Sequences>,
    _x: Data,
    _h_desc: In<Shape>,
    _hx: Data,
    y_desc: In<Sequences>,
    _y: Data,
    weights_size: usize,
    dweights: Data,
    workspace_size: usize,
    workspace: Data,
    reserve_size: usize,
    reserve: Data,
) -> Status {
    guard(|| {
        let problem = Problem::new(&handle, &network, &x_desc, Some(&y_desc))?;
        let dweights = problem.settings.weights("the gradient's weight space", dweights, weights_size)?;
        let (reserve, beta) = (problem.reserve(reserve, reserve_size)?, if flag("addGrad", mode)? { 0.0 } else { 1.0 });
        let (plan, workspace) = (problem.backward_weights()?, Workspace { data: workspace, bytes: workspace_size });
        problem.handle.run(|io| {
            let (launch, reserve) = (io.launch_in(workspace, plan.workspace_size())?, io.input(&reserve)?);
            Ok(plan.run_with(launch, reserve, io.output(&dweights, (1.0, beta))?)?)
        })
    })
}
