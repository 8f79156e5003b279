//! Convolution. Each pass has the same seven functions, in which `a` and `b` are its inputs in cuDNN's order.

mod algorithms;
mod descriptor;
mod fused;
mod pass;
mod search;

use std::ffi::c_int;

use kernite::Plan;
use kernite::op::{ConvBackwardData, ConvBackwardFilter, ConvForward};

use self::algorithms::Problem;
use self::descriptor::Convolution;
use self::pass::Pass;
use self::search::{Performance, Results};
use crate::ffi::{Data, In, Out, Scalar, store};
use crate::handle::Handle;
use crate::operands::{Operand, Workspace};
use crate::shape::Shape;
use crate::status::{ALLOCATION_FAILED, Result, Status, guard};

fn run<P: Pass>(
    handle: &Handle,
    problem: &Problem,
    algorithm: c_int,
    data: [Data; 3],
    [alpha, beta]: [Scalar; 2],
    workspace: Workspace,
) -> Result {
    let operand = |index: usize| Operand::new(P::OPERANDS[index], &problem.operands[index], data[index]);
    let (a, b, out) = (operand(0)?, operand(1)?, operand(2)?);
    let (plan, needed) = problem.planned::<P>(handle, algorithm)?;
    workspace.require("the workspace", needed)?;
    let blend = out.blend(&alpha, &beta)?;
    let attempt = |plan: &Plan<P>| {
        handle.run(|io| {
            let launch = io.launch_in(workspace, plan.workspace_size())?;
            Ok(P::run(plan, launch, io.input(&a)?, io.input(&b)?, io.output(&out, blend)?)?)
        })
    };
    match attempt(&plan) {
        // Scratch is allocated before anything is launched, so the output is still as it was.
        Err(failure) if algorithm == 0 && failure.status == ALLOCATION_FAILED => {
            attempt(&problem.planned_without_scratch(handle)?)
        }
        outcome => outcome,
    }
}

macro_rules! export_pass {
    ($pass:ty: $run:ident, $workspace:ident, $count:ident, $rank:ident, $find:ident, $find_ex:ident, $prefer:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $run(
            handle: In<Handle>,
            alpha: Scalar,
            a_desc: In<Shape>,
            a: Data,
            b_desc: In<Shape>,
            b: Data,
            conv: In<Convolution>,
            algorithm: c_int,
            workspace: Data,
            workspace_size: usize,
            beta: Scalar,
            out_desc: In<Shape>,
            out: Data,
        ) -> Status {
            guard(|| {
                let problem = Problem::new::<$pass>(&conv, [&a_desc, &b_desc, &out_desc])?;
                let workspace = Workspace { data: workspace, bytes: workspace_size };
                run::<$pass>(handle.open()?, &problem, algorithm, [a, b, out], [alpha, beta], workspace)
            })
        }

        #[unsafe(no_mangle)]
        extern "C" fn $workspace(
            handle: In<Handle>,
            a: In<Shape>,
            b: In<Shape>,
            conv: In<Convolution>,
            out: In<Shape>,
            algorithm: c_int,
            size: Out<usize>,
        ) -> Status {
            guard(|| {
                let problem = Problem::new::<$pass>(&conv, [&a, &b, &out])?;
                store!(size = problem.engine::<$pass>(handle.open()?, algorithm)?.workspace)
            })
        }

        #[unsafe(no_mangle)]
        extern "C" fn $count(handle: In<Handle>, count: Out<c_int>) -> Status {
            guard(|| store!(count = handle.open().map(|_| <$pass>::algorithm_count())?))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $rank(
            handle: In<Handle>,
            a: In<Shape>,
            b: In<Shape>,
            conv: In<Convolution>,
            out: In<Shape>,
            requested: c_int,
            count: Out<c_int>,
            results: Out<Performance>,
        ) -> Status {
            guard(|| {
                let (handle, problem) = (handle.open()?, Problem::new::<$pass>(&conv, [&a, &b, &out])?);
                Results { requested, count, results }.store(&problem, || Ok(problem.ranking::<$pass>(handle)?.to_vec()))
            })
        }

        #[unsafe(no_mangle)]
        extern "C" fn $find(
            handle: In<Handle>,
            a: In<Shape>,
            b: In<Shape>,
            conv: In<Convolution>,
            out: In<Shape>,
            requested: c_int,
            count: Out<c_int>,
            results: Out<Performance>,
        ) -> Status {
            guard(|| {
                let (handle, problem) = (handle.open()?, Problem::new::<$pass>(&conv, [&a, &b, &out])?);
                let measure = || search::measured::<$pass>(handle, &problem, usize::MAX);
                Results { requested, count, results }.store(&problem, measure)
            })
        }

        /// Engines are timed on memory of their own, so the caller's stays as it is.
        #[unsafe(no_mangle)]
        extern "C" fn $find_ex(
            handle: In<Handle>,
            a_desc: In<Shape>,
            _a: Data,
            b_desc: In<Shape>,
            _b: Data,
            conv: In<Convolution>,
            out_desc: In<Shape>,
            _out: Data,
            requested: c_int,
            count: Out<c_int>,
            results: Out<Performance>,
            _workspace: Data,
            workspace_size: usize,
        ) -> Status {
            guard(|| {
                let (handle, problem) = (handle.open()?, Problem::new::<$pass>(&conv, [&a_desc, &b_desc, &out_desc])?);
                let measure = || search::measured::<$pass>(handle, &problem, workspace_size);
                Results { requested, count, results }.store(&problem, measure)
            })
        }

        #[unsafe(no_mangle)]
        extern "C" fn $prefer(
            handle: In<Handle>,
            a: In<Shape>,
            b: In<Shape>,
            conv: In<Convolution>,
            out: In<Shape>,
            preference: c_int,
            limit: usize,
            algorithm: Out<c_int>,
        ) -> Status {
            guard(|| {
                let problem = Problem::new::<$pass>(&conv, [&a, &b, &out])?;
                store!(algorithm = search::preferred::<$pass>(handle.open()?, &problem, preference, limit)?)
            })
        }
    };
}

export_pass! {
    ConvForward: cudnnConvolutionForward,
    cudnnGetConvolutionForwardWorkspaceSize,
    cudnnGetConvolutionForwardAlgorithmMaxCount,
    cudnnGetConvolutionForwardAlgorithm_v7,
    cudnnFindConvolutionForwardAlgorithm,
    cudnnFindConvolutionForwardAlgorithmEx,
    cudnnGetConvolutionForwardAlgorithm
}

export_pass! {
    ConvBackwardData: cudnnConvolutionBackwardData,
    cudnnGetConvolutionBackwardDataWorkspaceSize,
    cudnnGetConvolutionBackwardDataAlgorithmMaxCount,
    cudnnGetConvolutionBackwardDataAlgorithm_v7,
    cudnnFindConvolutionBackwardDataAlgorithm,
    cudnnFindConvolutionBackwardDataAlgorithmEx,
    cudnnGetConvolutionBackwardDataAlgorithm
}

export_pass! {
    ConvBackwardFilter: cudnnConvolutionBackwardFilter,
    cudnnGetConvolutionBackwardFilterWorkspaceSize,
    cudnnGetConvolutionBackwardFilterAlgorithmMaxCount,
    cudnnGetConvolutionBackwardFilterAlgorithm_v7,
    cudnnFindConvolutionBackwardFilterAlgorithm,
    cudnnFindConvolutionBackwardFilterAlgorithmEx,
    cudnnGetConvolutionBackwardFilterAlgorithm
}
