// relu, leaky_relu, celu and round. Each vector is read before it is written, so y may be x.
#include "ops/elementwise.h"
#include "cpu/kernels/walk.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA {
namespace {

// `arithmetic` is the time in nanoseconds that `function` takes on one vector.
template <class T, class Function>
void Map(const ops::Elementwise& op, const Pool& pool, double arithmetic, Function function) {
  const double cost = StreamNanoseconds(2 * sizeof(T)) + arithmetic / kLanes<T>;
  ParallelElements(pool, op.count, cost, [&](int64_t begin, int64_t end) {
    const T* x = static_cast<const T*>(op.x) + begin;
    T* y = static_cast<T*>(op.y) + begin;
    const Function local = function;  // Keeps its constants in registers across the stores.
    ForEachVector<T>(end - begin, [&](int64_t i, int64_t lanes) JAX_DEVOPS_INLINED {
      PrefetchAhead(x + i), PrefetchAhead(y + i);
      Store(y + i, local(Load(x + i, lanes)), lanes);
    });
  });
}

void Copy(const ops::Elementwise& op, const Pool& pool) {
  if (op.x == op.y) return;
  const int64_t bytes = op.count * SizeOf(op.dtype);
  ParallelElements(pool, bytes, StreamNanoseconds(2), [&](int64_t begin, int64_t end) {
    __builtin_memcpy(static_cast<char*>(op.y) + begin, static_cast<const char*>(op.x) + begin,
                     end - begin);
  });
}

// The largest signed integer that relu turns into 0. A float's bits, read as one, lie above those
// of -inf exactly if it is positive or NaN, so no type needs converting.
int64_t ReluFloor(Dtype dtype) {
  switch (dtype) {
    case Dtype::kF16:
      return static_cast<int16_t>(0xfc00);
    case Dtype::kBF16:
      return static_cast<int16_t>(0xff80);
    case Dtype::kF32:
      return BitCast<int32_t>(-kInfinity<float>);
    case Dtype::kF64:
      return BitCast<int64_t>(-kInfinity<double>);
    default:
      return 0;
  }
}

template <class T>
void RoundFloats(const ops::Round& op, const Pool& pool) {
  using V = Vec<T>;
  constexpr auto kInf = kInfinity<Compute<T>>;
  const Compute<T> power = op.power;
  if (op.decimals == 0) return Map<T>(op, pool, 0, [](V x) { return Rint(x); });
  if (op.decimals > 0) {
    return Map<T>(op, pool, 1, [=](V x) {
      const V scaled = x * power;
      return Abs(scaled) < kInf ? Rint(scaled) / power : x;
    });
  }
  const Compute<T> back = power < kInf ? power : 1;  // x / inf is already the signed 0.
  Map<T>(op, pool, 1, [=](V x) { return Abs(x) < kInf ? Rint(x / power) * back : x; });
}

// To a multiple of `step`, an even number or 0 for one beyond 64 bits.
template <class T>
T RoundInteger(T x, uint64_t step) {
  if (step == 0) return 0;
  const uint64_t size = x < 0 ? -static_cast<uint64_t>(x) : x;
  const uint64_t steps = size / step, rest = size % step;
  const uint64_t nearest = (steps + (rest + steps % 2 > step / 2)) * step;
  const uint64_t limit = (uint64_t{1} << (8 * sizeof(T) - 1)) - (x >= 0);
  return static_cast<T>(x < 0 ? -Min(nearest, limit) : Min(nearest, limit));
}

template <class T>
void RoundIntegers(const ops::Round& op, const Pool& pool) {
  if (op.decimals >= 0) return Copy(op, pool);
  constexpr int kMostDigits = 19;  // 10^20 does not fit.
  uint64_t step = -op.decimals <= kMostDigits;
  for (int digit = 0; digit < -op.decimals; ++digit) step *= 10;
  ParallelElements(pool, op.count, 3, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      static_cast<T*>(op.y)[i] = RoundInteger(static_cast<const T*>(op.x)[i], step);
    }
  });
}

}  // namespace

void Run(const ops::Relu& op, const Pool& pool) {
  if (op.dtype >= Dtype::kU8 && op.dtype <= Dtype::kU64) return Copy(op, pool);
  WithUnsignedType(SizeOf(op.dtype), [&]<class Bits>() {
    using T = std::make_signed_t<Bits>;
    const T floor = static_cast<T>(ReluFloor(op.dtype));
    Map<T>(op, pool, 0, [=](Vec<T> x) { return x & (x > floor); });
  });
}

void Run(const ops::LeakyRelu& op, const Pool& pool) {
  WithFloatType(op.dtype, [&]<class T>() {
    const Compute<T> alpha = op.alpha;
    Map<T>(op, pool, 0, [=](Vec<T> x) { return x >= 0 ? x : alpha * x; });
  });
}

void Run(const ops::Celu& op, const Pool& pool) {
  WithFloatType(op.dtype, [&]<class T>() {
    const Compute<T> alpha = op.alpha;
    Map<T>(op, pool, 3, [=](Vec<T> x) { return x >= 0 ? x : alpha * Expm1(x / alpha); });
  });
}

void Run(const ops::Round& op, const Pool& pool) {
  if (op.dtype == Dtype::kI32) return RoundIntegers<int32_t>(op, pool);
  if (op.dtype == Dtype::kI64) return RoundIntegers<int64_t>(op, pool);
  WithFloatType(op.dtype, [&]<class T>() { RoundFloats<T>(op, pool); });
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA
