// One language that compiles as CUDA and as OpenCL C 1.2: C99 without overloads, templates or libraries.
// The host defines THREADS, REAL_TYPE, REAL_IS_F64, REAL_IS_INTEGER, WIDE_INDEX, and `p_t` for each pointer `p`.

#ifdef __OPENCL_VERSION__
#define IS_CUDA 0
#if REAL_IS_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef long i64;
typedef ulong u64;
#define DEVICE static inline
#define GLOBAL __global
#define SHARED __local
#define IN_SHARED __local
#define CONSTANT __constant
#define THREAD_ID ((int)get_local_id(0))
#define BLOCK_ID ((index_t)get_group_id(0))
#define BLOCKS ((index_t)get_num_groups(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define BEGIN_KERNEL
// OpenCL C 1.2 has no such statement, but refuses an array of negative size.
#define STATIC_ASSERT(condition, reason) void static_assertion(char holds[(condition) ? 1 : -1])
#define float_from_bits as_float
#define bits_of_float as_uint
#else
#define IS_CUDA 1
typedef long long i64;
typedef unsigned long long u64;
#define DEVICE __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define IN_SHARED
#define CONSTANT static __device__ const
#define THREAD_ID ((int)threadIdx.x)
#define BLOCK_ID ((index_t)blockIdx.x)
#define BLOCKS ((index_t)gridDim.x)
#define BARRIER() __syncthreads()
#define STATIC_ASSERT static_assert
#define float_from_bits __uint_as_float
#define bits_of_float __float_as_uint
#define mul_hi __umulhi
#define atomic_add atomicAdd
#define atomic_min atomicMin
#define atomic_max atomicMax
#define INFINITY __uint_as_float(0x7f800000)
#define NAN __uint_as_float(0x7fffffff)
// A kernel may start before the one ahead of it ends, and must wait here before it touches global memory. No pointer
// may be `restrict`, which would let loads move above the wait.
#if __CUDA_ARCH__ >= 900
#define AWAIT_EARLIER_KERNELS() asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")
#else
#define AWAIT_EARLIER_KERNELS()
#endif
#ifdef AWAITS_BY_ITSELF
#define BEGIN_KERNEL
#else
#define BEGIN_KERNEL AWAIT_EARLIER_KERNELS()
#endif
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef int i32;
typedef float f32;
typedef u16 f16;
typedef u16 bf16;
#if REAL_IS_F64
typedef double f64;
#endif
typedef REAL_TYPE real;
#if WIDE_INDEX
typedef i64 index_t;
#else
typedef i32 index_t;
#endif

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define UNROLLED_FOR UNROLL for
#define ROLLED_FOR NO_UNROLL for
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define GLOBAL_ID (BLOCK_ID * THREADS + THREAD_ID)
#define PASTE_NOW(a, b) a##b
#define PASTE(a, b) PASTE_NOW(a, b)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(value, least, most) MIN(MAX(value, least), most)
#define WITHIN(index, size) ((index) >= 0 && (index) < (size))
#define EACH(index, count) UNROLL for (int index = 0; index < (count); ++index)

// Division by a number that the host knows. `n` must not be negative.
typedef struct {
  index_t value;
  u32 multiplier, shift;
} Divisor;

DEVICE index_t quotient(index_t n, Divisor by) {
#if WIDE_INDEX
  return n / by.value;
#else
  return (mul_hi((u32)n, by.multiplier) + (u32)n) >> by.shift;
#endif
}

// Gives `*n % by`, and leaves the quotient in `*n`.
DEVICE index_t take_digit(index_t* n, Divisor by) {
  const index_t rest = quotient(*n, by), digit = *n - rest * by.value;
  *n = rest;
  return digit;
}

// Good to a few units in the last place of an f32.
#if IS_CUDA && !REAL_IS_F64
#define fast_exp __expf
#define fast_exp2 exp2f
#define fast_log __logf
#define fast_log2 __log2f
#define fast_divide __fdividef
#else
#define fast_exp exp
#define fast_exp2 exp2
#define fast_log log
#define fast_log2 log2
#define fast_divide(a, b) ((a) / (b))
#endif

// Conversions between stored types and `real`: to the nearest, ties to even; integers saturate and take NaN as 0.
#if IS_CUDA
DEVICE f32 widen_f16(f16 bits) {
  f32 value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE f16 narrow_f16(f32 value) {
  f16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#else
DEVICE f32 widen_f16(f16 bits) { return vload_half(0, (const half*)&bits); }
DEVICE f16 narrow_f16(f32 value) {
  f16 bits;
  vstore_half_rte(value, 0, (half*)&bits);
  return bits;
}
#endif

DEVICE bf16 narrow_bf16(f32 value) {
#if __CUDA_ARCH__ >= 800
  bf16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const u32 bits = bits_of_float(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

DEVICE i64 saturate_between(real value, i64 least, i64 most) {
#if !REAL_IS_INTEGER
  value = value == value ? rint(value) : 0;
#endif
  return value <= (real)least ? least : value >= (real)most ? most : (i64)value;
}

#define decode_f16(stored) ((real)widen_f16(stored))
#define decode_bf16(stored) ((real)float_from_bits((u32)(stored) << 16))
#define decode_f32(stored) ((real)(stored))
#define decode_f64 decode_f32
#define decode_u8 decode_f32
#define decode_i32 decode_f32
#define decode_i64 decode_f32
#define encode_f16(value) narrow_f16((f32)(value))
#define encode_bf16(value) narrow_bf16((f32)(value))
#define encode_f32(value) ((f32)(value))
#define encode_f64(value) ((f64)(value))
#define encode_u8(value) ((u8)saturate_between(value, 0, 255))
#define encode_i32(value) ((i32)saturate_between(value, -0x7fffffff - 1, 0x7fffffff))
#define encode_i64(value) saturate_between(value, -(i64)0x7fffffffffffffff - 1, 0x7fffffffffffffff)

// `p` is the name of one of the kernel's pointers. With beta = 0 a blend does not read the old value.
#define DECODE(p, stored) PASTE(decode_, p##_t)(stored)
#define ENCODE(p, value) PASTE(encode_, p##_t)(value)
#define LOAD(p, at) DECODE(p, p[at])
#define STORE(p, at, value) (p[at] = ENCODE(p, value))
#define BLENDED(p, at, value) (p##_beta == 0 ? p##_alpha * (value) : p##_alpha * (value) + p##_beta * LOAD(p, at))
#define BLEND(p, at, value) STORE(p, at, BLENDED(p, at, value))

// Sixteen bytes of `p`. Lanes of the elements' own width keep LLVM from making a 128-bit integer, which Oclgrind lacks.
#if IS_CUDA
#define SIXTEEN_BYTES(p) uint4
#else
#define SIXTEEN_BYTES(p) PASTE(sixteen_bytes_of_, p##_t)
typedef uchar16 sixteen_bytes_of_u8;
typedef ushort8 sixteen_bytes_of_f16, sixteen_bytes_of_bf16;
typedef uint4 sixteen_bytes_of_f32, sixteen_bytes_of_i32;
typedef ulong2 sixteen_bytes_of_f64, sixteen_bytes_of_i64;
#endif

// `n` neighbouring elements of `p` as stored, in `.lane`. `n` is a power of two. In memory they start on a multiple
// of their size, or of 16 bytes if that is less.
#define RAW_VECTOR(p, n) \
  union { \
    p##_t lane[n]; \
    SIXTEEN_BYTES(p) b16[(sizeof(p##_t) * (n) + 15) / 16]; \
    uint2 b8; \
    u32 b4; \
    u16 b2; \
  }

#define LOAD_RAW(p, at, raw) \
  do { \
    GLOBAL const p##_t* from_ = p + (at); \
    if (sizeof((raw).lane) == sizeof(p##_t)) (raw).lane[0] = *from_; \
    else if (sizeof((raw).lane) == 2) (raw).b2 = *(GLOBAL const u16*)from_; \
    else if (sizeof((raw).lane) == 4) (raw).b4 = *(GLOBAL const u32*)from_; \
    else if (sizeof((raw).lane) == 8) (raw).b8 = *(GLOBAL const uint2*)from_; \
    else { \
      EACH(q_, (int)sizeof((raw).b16) / 16) (raw).b16[q_] = ((GLOBAL const SIXTEEN_BYTES(p)*)from_)[q_]; \
    } \
  } while (0)

#define STORE_RAW(p, at, raw) \
  do { \
    GLOBAL p##_t* to_ = p + (at); \
    if (sizeof((raw).lane) == sizeof(p##_t)) *to_ = (raw).lane[0]; \
    else if (sizeof((raw).lane) == 2) *(GLOBAL u16*)to_ = (raw).b2; \
    else if (sizeof((raw).lane) == 4) *(GLOBAL u32*)to_ = (raw).b4; \
    else if (sizeof((raw).lane) == 8) *(GLOBAL uint2*)to_ = (raw).b8; \
    else { \
      EACH(q_, (int)sizeof((raw).b16) / 16) ((GLOBAL SIXTEEN_BYTES(p)*)to_)[q_] = (raw).b16[q_]; \
    } \
  } while (0)

// The same, to and from an array of `n` reals.
#define LOAD_VECTOR(p, at, n, values) \
  do { \
    RAW_VECTOR(p, n) loaded_; \
    LOAD_RAW(p, at, loaded_); \
    EACH(l_, n) (values)[l_] = DECODE(p, loaded_.lane[l_]); \
  } while (0)

#define STORE_VECTOR(p, at, n, values) \
  do { \
    RAW_VECTOR(p, n) stored_; \
    EACH(l_, n) stored_.lane[l_] = ENCODE(p, (values)[l_]); \
    STORE_RAW(p, at, stored_); \
  } while (0)

// Replaces `values` with their blend, without storing it.
#define BLENDED_VECTOR(p, at, n, values) \
  do { \
    EACH(b_, n) (values)[b_] *= p##_alpha; \
    if (p##_beta != 0) { \
      real old_[n]; \
      LOAD_VECTOR(p, at, n, old_); \
      EACH(b_, n) (values)[b_] += p##_beta * old_[b_]; \
    } \
  } while (0)

#define BLEND_VECTOR(p, at, n, values) \
  do { \
    BLENDED_VECTOR(p, at, n, values); \
    STORE_VECTOR(p, at, n, values); \
  } while (0)
