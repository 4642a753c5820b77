// The loops behind the machine's two ceilings. Compiled on the machine that is measured, with
// VECTOR_BYTES set to the width of the instruction set under test.
#include <cstdint>

namespace {

using Vector = float __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
constexpr int kLanes = VECTOR_BYTES / sizeof(float);
// Independent sums: at least latency times pipes (4 x 2 on x86, 4 x 4 on large Arm cores).
#ifdef __aarch64__
constexpr int kChains = 24;
#else
constexpr int kChains = 12;
#endif
// Streams that are read side by side. One alone leaves some of a core's miss buffers idle.
constexpr int kStreams = 4;

}  // namespace

// Returns the number of floating-point operations. `inout` keeps them from being optimized away.
extern "C" int64_t multiply_add(float* inout, int64_t rounds) {
  const Vector factor = Vector{} + inout[0], term = Vector{} + inout[1];
  Vector sums[kChains];
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = term * float(chain);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = sums[chain] * factor + term;
  }
  Vector total{};
  for (int chain = 0; chain < kChains; ++chain) total += sums[chain];
  for (int lane = 0; lane < kLanes; ++lane) inout[2] += total[lane];
  return 2 * rounds * kChains * kLanes;
}

// This and the next return the number of bytes moved.
extern "C" int64_t read_floats(float* data, int64_t count, int64_t rounds) {
  const int64_t length = count / kLanes / kStreams / 2 * 2;
  const Vector* vectors = reinterpret_cast<const Vector*>(data);
  Vector sums[2 * kStreams] = {};
  for (int64_t round = 0; round < rounds; ++round) {
    for (int64_t i = 0; i < length; i += 2) {
#pragma GCC unroll 8
      for (int sum = 0; sum < 2 * kStreams; ++sum)
        sums[sum] += vectors[sum / 2 * length + i + sum % 2];
    }
  }
  for (const Vector& sum : sums) *reinterpret_cast<Vector*>(data) += sum * 0.0f;
  return rounds * length * kStreams * VECTOR_BYTES;
}

// From the first half to the second.
extern "C" int64_t copy_floats(float* data, int64_t count, int64_t rounds) {
  const int64_t length = count / kLanes / 2;
  Vector* vectors = reinterpret_cast<Vector*>(data);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < length; ++i) vectors[length + i] = -vectors[i];
    asm volatile("" ::: "memory");
  }
  return 2 * rounds * length * VECTOR_BYTES;
}
