// What the generated kernels use of CUDA, for a host compiler. It includes nothing, so that they compile quickly.
#define __global__
#define __device__
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another
#define memcpy __builtin_memcpy

struct Dim { unsigned x, y; };
extern "C" {
extern Dim threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void let_others_run();
unsigned long long exchange_in_warp(unsigned long long bits, unsigned lane_mask);
void check_aligned(const void* address, unsigned size);
#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(fabs) UNARY(sqrt) UNARY(cbrt) UNARY(erf) UNARY(erfc)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(atan2) BINARY(pow) BINARY(hypot) BINARY(fmod) BINARY(copysign)
double fma(double, double, double); float fmaf(float, float, float);
}

inline unsigned thread_anew() { return threadIdx.x; }
inline unsigned block_anew() { return blockIdx.x; }

template <class T> T __shfl_xor_sync(unsigned, T value, unsigned lane_mask) {
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = exchange_in_warp(bits, lane_mask);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T> T atomicAdd(T* at, T value) { check_aligned(at, sizeof(T)); T old = *at; *at += value; return old; }
template <class T> T atomicMax(T* at, T value) {
  check_aligned(at, sizeof(T));
  T old = *at;
  if (old < value) *at = value;
  return old;
}
// Other threads get in between two attempts, as they would on a device.
template <class T> T atomicCAS(T* at, T expected, T value) {
  check_aligned(at, sizeof(T));
  let_others_run();
  T old = *at;
  if (old == expected) *at = value;
  return old;
}
