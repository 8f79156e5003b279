//! A loaded CUDA kernel, and the packing of its parameters.

use std::ffi::{CString, c_int, c_void};
use std::ptr::null_mut;

use super::api::{Api, EncodedMap, LaunchAttribute, LaunchConfig, call};
use super::context::{Context, handle};
use crate::DType;
use crate::backend::Queue;
use crate::error::{Result, ensure, error};
use crate::gpu::launch::{KernelLaunch, Together};
use crate::gpu::runtime::{Function, Value};
use crate::gpu::tensor_map::{BoxShape, TensorMap};

const MAX_PARAMETERS: usize = 256;
const MAX_TENSOR_MAPS: usize = 5;

pub(super) struct CudaFunction {
    context: Context,
    handle: usize,
    /// Lets a kernel start while the one before it drains. `BEGIN_KERNEL` holds it back from memory until then.
    starts_early: bool,
}

impl CudaFunction {
    pub fn load(context: Context, name: &str, cubin: &[u8], shared: usize, starts_early: bool) -> Result<Self> {
        const STATIC_SHARED: c_int = 1;
        const MAX_DYNAMIC_SHARED: c_int = 8;
        let name = CString::new(name).map_err(|_| error!(Compilation, "{name:?} is no name for a kernel"))?;
        let (mut module, mut function, mut declared) = (null_mut(), null_mut(), 0);
        // SAFETY: the image is NVRTC's output, whole, and every pointer is valid.
        context.enter_relaxed(|api| unsafe {
            call!(api, cuModuleLoadData(&mut module, cubin.as_ptr()))?;
            call!(api, cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            call!(api, cuFuncGetAttribute(&mut declared, STATIC_SHARED, function))?;
            call!(api, cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED, shared as c_int - declared))
        })?;
        Ok(Self { context, handle: function.expose_provenance(), starts_early })
    }
}

impl Function for CudaFunction {
    unsafe fn launch(
        &self,
        queue: Queue,
        launch: &KernelLaunch,
        values: &mut dyn Iterator<Item = Value<'_>>,
    ) -> Result<()> {
        const COOPERATIVE: c_int = 2;
        const CLUSTER_DIMENSION: c_int = 4;
        const PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;
        self.context.enter(|api| {
            let (mut words, mut maps) = ([0u64; MAX_PARAMETERS], [EncodedMap([0; 128]); MAX_TENSOR_MAPS]);
            let (mut pointers, mut free_maps) = ([null_mut::<c_void>(); MAX_PARAMETERS], maps.iter_mut());
            for ((word, pointer), value) in words.iter_mut().zip(&mut pointers).zip(&mut *values) {
                // Hosts of CUDA are little-endian, so a narrow value is the start of its word.
                *word = match value {
                    Value::Pointer(address) => address.offset as u64,
                    Value::Bits32(bits) => bits.into(),
                    Value::Bits64(bits) => bits,
                    Value::TensorMap(map, address) => {
                        let encoded = free_maps.next().ok_or_else(|| error!(Unsupported, "too many tensor maps"))?;
                        encode(api, map, address.offset, encoded)?;
                        *pointer = std::ptr::from_mut(encoded).cast();
                        continue;
                    }
                };
                *pointer = std::ptr::from_mut(word).cast();
            }
            ensure!(Unsupported: values.next().is_none(), "{} has over {MAX_PARAMETERS} parameters", launch.name);
            let (together, size) = match launch.together {
                Together::Cluster(blocks) => (CLUSTER_DIMENSION, blocks as c_int),
                Together::Grid | Together::None => (COOPERATIVE, 1),
            };
            let mut all =
                [together, PROGRAMMATIC_STREAM_SERIALIZATION].map(|id| LaunchAttribute { id: [id, 0], value: [1; 16] });
            all[0].value[0] = size;
            let is_early = self.starts_early && launch.starts_early;
            let attributes = &all[usize::from(launch.together == Together::None)..1 + usize::from(is_early)];
            let config = LaunchConfig {
                grid: [launch.blocks as u32, 1, 1],
                block: [launch.threads as u32, 1, 1],
                shared_bytes: launch.dynamic_shared as u32,
                stream: handle(queue.0),
                attributes: attributes.as_ptr(),
                attribute_count: attributes.len() as u32,
            };
            // SAFETY: `pointers` has an entry for each of `values`, which match the kernel's parameters. The driver
            // copies them before it returns.
            unsafe { call!(api, cuLaunchKernelEx(&config, handle(self.handle), pointers.as_mut_ptr(), null_mut())) }
        })
    }
}

fn encode(api: &Api, map: &TensorMap, address: usize, encoded: &mut EncodedMap) -> Result<()> {
    const NO_INTERLEAVE: c_int = 0;
    const FETCH_128_BYTES: c_int = 2;
    const FILL_WITH_ZEROS: c_int = 0;
    fn padded<T: Copy + Default, U: Copy>(values: &[U], convert: impl Fn(U) -> T) -> [T; 5] {
        std::array::from_fn(|axis| values.get(axis).copied().map(&convert).unwrap_or_default())
    }
    let dtype = match map.dtype {
        DType::F16 => 6,
        DType::BF16 => 9,
        DType::F32 if map.rounds_to_tf32 => 11,
        DType::F32 => 7,
        other => return Err(error!(Unsupported, "no tensor map holds {other}")),
    };
    let (rank, swizzle) = (map.sizes.len() as u32, (map.swizzle / 16).ilog2() as c_int);
    let (sizes, steps) = (padded(&map.sizes, |size| size as u64), padded(&map.steps, |step| step as u32));
    let strides = padded(&map.strides, |stride| (stride * map.dtype.size()) as u64);
    let (sizes, strides, steps) = (sizes.as_ptr(), strides.as_ptr(), steps.as_ptr());
    // SAFETY: every array has five entries, the most that the driver reads, and the address is only recorded.
    unsafe {
        match &map.shape {
            BoxShape::Tile(tile) => {
                let tile = padded(tile, |size| size as u32);
                call!(
                    api,
                    cuTensorMapEncodeTiled(
                        encoded,
                        dtype,
                        rank,
                        address,
                        sizes,
                        strides,
                        tile.as_ptr(),
                        steps,
                        NO_INTERLEAVE,
                        swizzle,
                        FETCH_128_BYTES,
                        FILL_WITH_ZEROS,
                    )
                )
            }
            BoxShape::Im2col { lower, upper, channels, pixels } => {
                let [lower, upper] = [lower, upper].map(|corner| padded(corner, |offset| offset as c_int));
                call!(
                    api,
                    cuTensorMapEncodeIm2col(
                        encoded,
                        dtype,
                        rank,
                        address,
                        sizes,
                        strides,
                        lower.as_ptr(),
                        upper.as_ptr(),
                        *channels as u32,
                        *pixels as u32,
                        steps,
                        NO_INTERLEAVE,
                        swizzle,
                        FETCH_128_BYTES,
                        FILL_WITH_ZEROS,
                    )
                )?;
                // Drivers up to CUDA 13.1 set a bit here that makes the hardware fault on tensors under 128 KiB.
                let mut version = 0;
                call!(api, cuDriverGetVersion(&mut version))?;
                let last: usize =
                    map.sizes[1..].iter().zip(&map.strides).map(|(size, stride)| (size - 1) * stride).sum();
                if version <= 13_010 && (last + map.sizes[0]) * map.dtype.size() < 128 << 10 {
                    encoded.0[10] &= !(1 << 5);
                }
                Ok(())
            }
        }
    }
}
