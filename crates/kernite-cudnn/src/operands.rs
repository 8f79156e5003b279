//! The caller's memory as Kernite's views: in place on the CPU and CUDA, and through copies on OpenCL.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use kernite::{DType, Device, DeviceKind, Launch, Stream, Tensor, TensorDesc, View, ViewMut};
use typed_arena::Arena;

use crate::ffi::{Data, Scalar};
use crate::status::{Result, require};

/// More than any call has.
const MOST_INPUTS: usize = 8;

/// A tensor that the caller passed.
#[derive(Clone, Copy)]
pub struct Operand {
    pub name: &'static str,
    pub desc: TensorDesc,
    pub data: Data,
}

impl Operand {
    pub fn new(name: &'static str, desc: &TensorDesc, data: Data) -> Result<Self> {
        require!(!data.is_null() || desc.is_empty(), "{name} is null");
        Ok(Self { name, desc: *desc, data })
    }

    /// The alpha and beta that blend a result into this tensor.
    pub fn blend(&self, alpha: &Scalar, beta: &Scalar) -> Result<(f64, f64)> {
        Ok((alpha.factor("alpha", self.desc.dtype())?, beta.factor("beta", self.desc.dtype())?))
    }

    /// Checks that this is either apart from `input` or exactly it, for operations that can work in place.
    pub fn may_replace(&self, input: &Self) -> Result {
        let (name, other) = (self.name, input.name);
        require!(
            self.data != input.data || self.desc == input.desc || self.desc.is_empty(),
            "{name} has the address of {other}, but it is {} and {other} is {}",
            self.desc,
            input.desc
        );
        Ok(())
    }
}

/// The caller's workspace.
#[derive(Clone, Copy, Default)]
pub struct Workspace {
    pub data: Data,
    pub bytes: usize,
}

impl Workspace {
    const ALIGNMENT: usize = 16;

    /// What [`take`](Self::take) uses of it for a tensor of `bytes`.
    pub fn room(bytes: usize) -> usize {
        bytes + Self::ALIGNMENT
    }

    /// Takes a tensor from its start.
    pub fn take(&mut self, name: &'static str, desc: &TensorDesc) -> Result<Operand> {
        let (room, start) = (Self::room(desc.span_bytes()), self.data);
        self.require(&format!("the workspace that is left for {name}"), room)?;
        *self = Self { data: start.plus(room), bytes: self.bytes - room };
        Operand::new(name, desc, start.aligned_up(Self::ALIGNMENT))
    }

    pub fn require(&self, name: &str, needed: usize) -> Result {
        require!(self.bytes >= needed, "{name} has {} bytes, but {needed} are needed", self.bytes);
        require!(needed == 0 || !self.data.is_null(), "{name} is null, but {needed} bytes are needed");
        Ok(())
    }
}

/// What a handle keeps for one of the caller's streams.
pub struct Lane {
    pub stream: Stream,
    /// Room for statistics that the caller did not save. None is freed, since a graph may use it.
    pub spares: Mutex<Vec<Tensor>>,
}

impl Lane {
    pub fn new(stream: Stream) -> Arc<Self> {
        Arc::new(Self { stream, spares: Mutex::default() })
    }
}

/// The views of one call.
pub struct Operands<'a> {
    pub device: &'a Device,
    pub lane: &'a Lane,
    /// Only on OpenCL.
    copies: Option<Arena<Copied>>,
    inputs: [Cell<(Data, &'static str)>; MOST_INPUTS],
}

struct Copied {
    tensor: Tensor,
    /// Where an output goes back to.
    home: Option<Data>,
}

impl<'a> Operands<'a> {
    pub fn new(device: &'a Device, lane: &'a Lane) -> Self {
        let copies = (device.kind() == DeviceKind::OpenCl).then(Arena::new);
        Self { device, lane, copies, inputs: Default::default() }
    }

    pub fn launch(&self) -> Launch<'_> {
        Launch::on(&self.lane.stream)
    }

    /// With the caller's workspace if that holds `needed` bytes, and otherwise with the stream's scratch.
    pub fn launch_in(&self, workspace: Workspace, needed: usize) -> Result<Launch<'_>> {
        if needed == 0 || workspace.bytes < needed || workspace.data.is_null() || self.copies.is_some() {
            return Ok(self.launch());
        }
        let desc = TensorDesc::strided(DType::U8, &[needed], &[1])?;
        // SAFETY: the caller lends these bytes for the call.
        Ok(self.launch().workspace(unsafe { ViewMut::from_raw(self.device, &desc, workspace.data.pointer())? }))
    }

    pub fn input(&self, operand: &Operand) -> Result<View<'_>> {
        if let Some(free) = self.inputs.iter().find(|input| input.get().0.is_null() && !operand.desc.is_empty()) {
            free.set((operand.data, operand.name));
        }
        match &self.copies {
            Some(copies) => Ok(copies.alloc(self.copy_in(operand, None)?).tensor.view()),
            // SAFETY: the caller vouches that the memory is as its descriptor says.
            None => Ok(unsafe { View::from_raw(self.device, &operand.desc, operand.data.pointer())? }),
        }
    }

    /// An output that must be apart from the inputs taken before it.
    pub fn output(&self, operand: &Operand, blend: (f64, f64)) -> Result<ViewMut<'_>> {
        for (data, input) in self.inputs.iter().map(Cell::get).take_while(|(data, _)| !data.is_null()) {
            let is_apart = data != operand.data || operand.desc.is_empty();
            require!(is_apart, "{} has the address of {input}, but this call cannot work in place", operand.name);
        }
        self.output_over(operand, blend, &[])
    }

    /// An output that may be exactly one of `inputs`.
    pub fn output_over(
        &self,
        operand: &Operand,
        (alpha, beta): (f64, f64),
        inputs: &[&Operand],
    ) -> Result<ViewMut<'_>> {
        inputs.iter().try_for_each(|input| operand.may_replace(input))?;
        Ok(self.writable(operand, Some(operand.data))?.blend(alpha, beta))
    }

    /// An output of the call, for a step whose result there is not wanted.
    pub fn scribble(&self, operand: &Operand) -> Result<ViewMut<'_>> {
        self.writable(operand, None)
    }

    fn writable(&self, operand: &Operand, home: Option<Data>) -> Result<ViewMut<'_>> {
        match &self.copies {
            Some(copies) => Ok(copies.alloc(self.copy_in(operand, home)?).tensor.view_mut()),
            // SAFETY: the caller vouches that the memory is as its descriptor says, and that nothing else uses it.
            None => Ok(unsafe { ViewMut::from_raw(self.device, &operand.desc, operand.data.pointer())? }),
        }
    }

    fn copy_in(&self, Operand { desc, data, .. }: &Operand, home: Option<Data>) -> Result<Copied> {
        let mut tensor = Tensor::zeros(self.device, desc)?;
        if !desc.is_empty() {
            // SAFETY: the caller's tensor lies in one block of host memory.
            let span = unsafe { std::slice::from_raw_parts(data.pointer(), desc.span_bytes()) };
            tensor.view_mut().write_bytes(&self.lane.stream, span)?;
        }
        Ok(Copied { tensor, home })
    }

    /// Brings copied outputs home.
    pub fn finish(&mut self) -> Result {
        let Some(copies) = &mut self.copies else { return Ok(()) };
        for Copied { tensor, home } in copies.iter_mut() {
            let desc = tensor.desc();
            let Some(home) = home.filter(|_| !desc.is_empty()) else { continue };
            let mut span = vec![0; desc.span_bytes()];
            tensor.view().read_bytes(&self.lane.stream, &mut span)?;
            // The gaps are not ours to write: another thread may be filling them.
            for_each_run(desc, 0, 0, &mut |start, bytes| {
                // SAFETY: these are elements of the caller's output.
                unsafe { home.pointer().add(start).copy_from_nonoverlapping(span[start..].as_ptr(), bytes) }
            });
        }
        Ok(())
    }
}

/// Visits the offset and length in bytes of each gapless run of the axes from `axis` on.
fn for_each_run(desc: &TensorDesc, axis: usize, offset: usize, visit: &mut dyn FnMut(usize, usize)) {
    let (sizes, strides, element) = (&desc.sizes()[axis..], &desc.strides()[axis..], desc.dtype().size());
    let span = 1 + sizes.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>();
    if span == sizes.iter().product::<usize>() {
        return visit(offset * element, span * element);
    }
    (0..sizes[0]).for_each(|index| for_each_run(desc, axis + 1, offset + index * strides[0], visit));
}
