//! Reductions, and the gradient of a bias.

use std::ffi::c_int;

use kernite::op::{Reduce, Reduction};
use kernite::{DType, Plan, TensorDesc};

use crate::ffi::{Data, In, Out, Owned, Scalar, flag, lifecycle, store, variant};
use crate::handle::Handle;
use crate::operands::{Operand, Workspace};
use crate::shape::{Shape, dtype, same_type, with_rank};
use crate::status::{Result, Status, guard, require};

/// By cuDNN's number: the reduction, and the one that finds its indices.
const REDUCTIONS: [(Reduction, Option<Reduction>); 9] = [
    (Reduction::Sum, None),
    (Reduction::Product, None),
    (Reduction::Minimum, Some(Reduction::ArgMinimum)),
    (Reduction::Maximum, Some(Reduction::ArgMaximum)),
    (Reduction::MaximumMagnitude, Some(Reduction::ArgMaximumMagnitude)),
    (Reduction::Mean, None),
    (Reduction::Norm1, None),
    (Reduction::Norm2, None),
    (Reduction::ProductOfNonZeros, None),
];

/// The reduction that cuDNN numbers `code`, which is below 9.
pub fn reduction(code: usize) -> Reduction {
    REDUCTIONS[code].0
}

#[derive(Default)]
pub struct ReduceTensor {
    operation: c_int,
    compute_type: c_int,
    propagate_nan: bool,
    wants_indices: bool,
    index_type: c_int,
}

fn planned(handle: &Handle, reduction: Reduction, x: &TensorDesc, y: &TensorDesc) -> Result<Plan<Reduce>> {
    handle.plan(&(reduction, *x, *y), |(reduction, x, y)| Ok(Reduce::new(*reduction, x, &with_rank(y, x.rank())?)?))
}

struct Plans {
    values: Plan<Reduce>,
    indices: Option<(Plan<Reduce>, TensorDesc)>,
}

impl Plans {
    fn new(handle: &Handle, descriptor: &In<ReduceTensor>, a: &TensorDesc, c: &TensorDesc) -> Result<Self> {
        let settings = descriptor.get("the descriptor")?;
        let (reduction, search) = REDUCTIONS[settings.operation as usize];
        let indices = search.filter(|_| settings.wants_indices).map(|search| {
            require!(NOT_SUPPORTED: settings.index_type < 2, "the index type has under 32 bits; expected 32 or 64");
            let desc = c.contiguous().with_dtype([DType::I32, DType::I64][settings.index_type as usize]);
            Ok((planned(handle, search, a, &desc)?, desc))
        });
        Ok(Self { values: planned(handle, reduction, a, c)?, indices: indices.transpose()? })
    }

    fn workspace_size(&self) -> usize {
        self.indices.iter().map(|(plan, _)| plan.workspace_size()).fold(self.values.workspace_size(), usize::max)
    }

    fn indices_size(&self) -> usize {
        self.indices.as_ref().map_or(0, |(_, desc)| desc.span_bytes())
    }
}

lifecycle!(ReduceTensor: cudnnCreateReduceTensorDescriptor, cudnnDestroyReduceTensorDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnSetReduceTensorDescriptor(
    descriptor: Owned<ReduceTensor>,
    operation: c_int,
    compute_type: c_int,
    nan: c_int,
    indices: c_int,
    index_type: c_int,
) -> Status {
    guard(|| {
        dtype("the compute type", compute_type)?;
        descriptor.set(ReduceTensor {
            operation: variant("the operation", operation, REDUCTIONS.len() as c_int)?,
            compute_type,
            propagate_nan: flag("the NaN option", nan)?,
            wants_indices: flag("the indices option", indices)?,
            index_type: variant("the index type", index_type, 4)?,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetReduceTensorDescriptor(
    descriptor: In<ReduceTensor>,
    operation: Out<c_int>,
    compute_type: Out<c_int>,
    nan: Out<c_int>,
    indices: Out<c_int>,
    index_type: Out<c_int>,
) -> Status {
    guard(|| {
        let held = descriptor.get("the descriptor")?;
        store!(
            operation = held.operation,
            compute_type = held.compute_type,
            nan = held.propagate_nan.into(),
            indices = held.wants_indices.into(),
            index_type = held.index_type
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetReductionIndicesSize(
    handle: In<Handle>,
    descriptor: In<ReduceTensor>,
    a: In<Shape>,
    c: In<Shape>,
    size: Out<usize>,
) -> Status {
    guard(|| store!(size = Plans::new(handle.open()?, &descriptor, a.desc("A")?, c.desc("C")?)?.indices_size()))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetReductionWorkspaceSize(
    handle: In<Handle>,
    descriptor: In<ReduceTensor>,
    a: In<Shape>,
    c: In<Shape>,
    size: Out<usize>,
) -> Status {
    guard(|| store!(size = Plans::new(handle.open()?, &descriptor, a.desc("A")?, c.desc("C")?)?.workspace_size()))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnReduceTensor(
    handle: In<Handle>,
    descriptor: In<ReduceTensor>,
    indices: Data,
    indices_size: usize,
    workspace: Data,
    workspace_size: usize,
    alpha: Scalar,
    a_desc: In<Shape>,
    a: Data,
    beta: Scalar,
    c_desc: In<Shape>,
    c: Data,
) -> Status {
    guard(|| {
        let (handle, a, c) = (handle.open()?, a_desc.at("A", a)?, c_desc.at("C", c)?);
        let plans = Plans::new(handle, &descriptor, &a.desc, &c.desc)?;
        let (workspace, needed) = (Workspace { data: workspace, bytes: workspace_size }, plans.workspace_size());
        workspace.require("the workspace", needed)?;
        Workspace { data: indices, bytes: indices_size }.require("the space for indices", plans.indices_size())?;
        handle.run(|io| {
            let (a, c) = (io.input(&a)?, io.output(&c, c.blend(&alpha, &beta)?)?);
            if let Some((search, desc)) = plans.indices {
                let indices = io.output(&Operand::new("the indices", &desc, indices)?, (1.0, 0.0))?;
                search.run_with(io.launch_in(workspace, needed)?, a, indices)?;
            }
            Ok(plans.values.run_with(io.launch_in(workspace, needed)?, a, c)?)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnConvolutionBackwardBias(
    handle: In<Handle>,
    alpha: Scalar,
    dy_desc: In<Shape>,
    dy: Data,
    beta: Scalar,
    db_desc: In<Shape>,
    db: Data,
) -> Status {
    guard(|| {
        let (handle, dy, db) = (handle.open()?, dy_desc.at("dy", dy)?, db_desc.at("db", db)?);
        let (channels, sizes) = (dy.desc.sizes()[1], db.desc.sizes());
        let fits = sizes[1] == channels && db.desc.len() == channels;
        require!(fits, "db has sizes {sizes:?}; expected {channels} channels and 1 on the other axes");
        same_type("db", &db.desc, dy.desc.dtype())?;
        let plan = planned(handle, Reduction::Sum, &dy.desc, &db.desc)?;
        handle.run(|io| Ok(plan.run_with(io.launch(), io.input(&dy)?, io.output(&db, db.blend(&alpha, &beta)?)?)?))
    })
}
