// These hide how a pointer to global memory, or a 32-bit number, was made, so that it is not made again for each use.
#if IS_CUDA
#define SETTLE(p) \
  asm("" : "+l"(p)); \
  __builtin_assume(__isGlobal(p))
#define SETTLE_NUMBER(number) asm("" : "+r"(number))
#else
#define SETTLE(p)
#define SETTLE_NUMBER(number)
#endif
