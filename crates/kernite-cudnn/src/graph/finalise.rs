//! Finalising a descriptor: its checks, and the answers that can then be read from it.

use std::sync::Arc;

use kernite::{Device, log};

use super::attribute::Attribute::*;
use super::descriptor::{Descriptor, Value};
use super::engines::{self, Engine};
use super::execute::Executable;
use super::flow::{Flow, Node, Tensor};
use super::kind::Kind;
use super::{foresight, stored};
use crate::status::{Failure, Result, failure, report, require};

const FALLBACK_MODE: i64 = 2;

/// A graph's outcome: its engines, or why it has none.
type Engines = Result<Vec<Engine>>;

pub fn finalise(mut descriptor: Descriptor) -> Result<Arc<Descriptor>> {
    descriptor.check_complete()?;
    match descriptor.kind {
        Kind::Tensor => Tensor(&descriptor).check()?,
        Kind::ConvolutionSettings => convolution(&descriptor)?,
        Kind::Pointwise => {
            let outputs = Node(&descriptor).outputs().count();
            require!(outputs == 1, "a pointwise operation has {outputs} of YDESC and DXDESC; expected one");
        }
        Kind::SdpaForward => {
            let inner = descriptor.links(SDPA_FWD_SUBGRAPH).iter().flat_map(|graph| graph.links(OPERATIONGRAPH_OPS));
            let is_nested = inner.into_iter().any(|operation| operation.kind == Kind::SdpaForward);
            require!(!is_nested, "the subgraph of attention holds attention");
        }
        Kind::Graph => graph(&mut descriptor)?,
        Kind::Heuristics => heuristics(&mut descriptor)?,
        Kind::Engine => {
            let notes = engine(&descriptor)?.notes();
            descriptor.put(ENGINE_NUMERICAL_NOTE, Value::Numbers(notes));
        }
        Kind::EngineConfig => {
            let knobs = descriptor.links(ENGINECFG_KNOB_CHOICES).len();
            require!(NOT_SUPPORTED: knobs == 0, "{knobs} knobs are chosen, but Kernite's engines have none");
            let workspace = engine(descriptor.link(ENGINECFG_ENGINE)?)?.workspace;
            descriptor.put(ENGINECFG_WORKSPACE_SIZE, workspace as i64);
        }
        Kind::Plan => plan(&mut descriptor)?,
        _ => {}
    }
    Ok(Arc::new(descriptor))
}

fn convolution(settings: &Descriptor) -> Result {
    let axes = settings.number(CONVOLUTION_SPATIAL_DIMS).unwrap_or(0);
    let least = [
        (CONVOLUTION_PRE_PADDINGS, 0),
        (CONVOLUTION_POST_PADDINGS, 0),
        (CONVOLUTION_DILATIONS, 1),
        (CONVOLUTION_FILTER_STRIDES, 1),
    ];
    for (attribute, least) in least {
        let given = settings.numbers(attribute);
        let fits = given.len() as i64 == axes && given.iter().all(|&value| value >= least);
        require!(fits, "{attribute} is {given:?}; expected {axes} values of {least} or more");
    }
    Ok(())
}

/// A graph that Kernite cannot run still finalises, as a subgraph must, and then has no engines.
fn graph(graph: &mut Descriptor) -> Result {
    let flow = Flow::new(graph.links(OPERATIONGRAPH_OPS))?;
    let is_dynamic =
        graph.flag(OPERATIONGRAPH_IS_DYNAMIC_SHAPE_ENABLED) || graph.flag(OPERATIONGRAPH_IS_OVERRIDE_SHAPE_ENABLED);
    let engines: Engines = match graph.device(OPERATIONGRAPH_HANDLE) {
        None => Err(failure!(NOT_SUPPORTED, "it has no handle")),
        Some(_) if is_dynamic => Err(failure!(NOT_SUPPORTED, "its shapes are dynamic")),
        Some(device) => engines::of(&flow, device),
    };
    let count = engines.iter().flatten().map(|engine| engine.index + 1).max().unwrap_or(0);
    graph.put(OPERATIONGRAPH_ENGINE_GLOBAL_COUNT, count);
    graph.conclude(engines);
    Ok(())
}

fn engines_of(graph: &Descriptor) -> Result<&[Engine]> {
    let refusal = |cause: &Failure| failure!(NOT_SUPPORTED, "Kernite has no engine for this graph: {}", cause.message);
    graph.outcome::<Engines>().expect("a linked graph is finalised").as_deref().map_err(refusal)
}

fn engine(engine: &Descriptor) -> Result<&Engine> {
    let (engines, index) = (engines_of(engine.link(ENGINE_OPERATION_GRAPH)?)?, engine.number(ENGINE_GLOBAL_INDEX));
    engines.iter().find(|engine| Some(engine.index) == index).ok_or_else(|| {
        let known = Vec::from_iter(engines.iter().map(|engine| engine.index));
        failure!(NOT_SUPPORTED, "the engine's index is {}; this graph has {known:?}", index.unwrap_or(0))
    })
}

fn configuration(graph: &Arc<Descriptor>, index: i64) -> Result<Arc<Descriptor>> {
    let (mut engine, mut configuration) = (Descriptor::new(Kind::Engine), Descriptor::new(Kind::EngineConfig));
    engine.put(ENGINE_OPERATION_GRAPH, graph);
    engine.put(ENGINE_GLOBAL_INDEX, index);
    configuration.put(ENGINECFG_ENGINE, &finalise(engine)?);
    finalise(configuration)
}

fn heuristics(heuristics: &mut Descriptor) -> Result {
    let graph = heuristics.link(ENGINEHEUR_OPERATION_GRAPH)?;
    let engines = engines_of(graph).unwrap_or_else(|refusal| {
        // The call succeeds with an empty list, and leaves the reason as the last error.
        report("cudnnBackendFinalize", refusal);
        log(format_args!("the refused graph is {}", stored::Listing(graph)));
        &[]
    });
    let listed = engines::recommended(engines, heuristics.number(ENGINEHEUR_MODE) == Some(FALLBACK_MODE));
    let results = listed.map(|engine| configuration(graph, engine.index)).collect::<Result<_>>()?;
    heuristics.put(ENGINEHEUR_RESULTS, Value::Links(results));
    Ok(())
}

fn plan(plan: &mut Descriptor) -> Result {
    let mut promised = None;
    if let Some(Value::Text(text)) = plan.value(EXECUTION_PLAN_JSON_REPRESENTATION) {
        let device = plan.device(EXECUTION_PLAN_HANDLE);
        let (configuration, workspace) =
            load(text, device.ok_or_else(|| failure!(BAD_PARAM, "a stored plan needs {EXECUTION_PLAN_HANDLE}"))?)?;
        plan.put(EXECUTION_PLAN_ENGINE_CONFIG, &configuration);
        promised = Some(workspace);
    }
    let chosen = plan.link(EXECUTION_PLAN_ENGINE_CONFIG)?.link(ENGINECFG_ENGINE)?;
    let engine = engine(chosen)?;
    // A client sizes its buffers when it stores the plan.
    let (workspace, needed) = (promised.unwrap_or(engine.workspace), engine.workspace);
    require!(
        NOT_SUPPORTED: needed <= workspace,
        "the stored plan has {workspace} bytes of workspace, but this device and release need {needed}; build it again"
    );
    let built = foresight::build(engine, engines_of(chosen.link(ENGINE_OPERATION_GRAPH)?)?)?;
    plan.put(EXECUTION_PLAN_WORKSPACE_SIZE, workspace as i64);
    plan.conclude(Executable { workspace, ..built });
    Ok(())
}

/// The configuration of a stored plan, and its workspace.
fn load(text: &[u8], device: &Device) -> Result<(Arc<Descriptor>, usize)> {
    let stored::Loaded { mut graph, engine, workspace } = stored::load(text, finalise)?;
    graph.put(OPERATIONGRAPH_HANDLE, Value::Device(device.clone()));
    Ok((configuration(&finalise(graph)?, engine)?, workspace))
}
