// softmax and its gradient along lines of any length.
//
// The threads of a line take turns at its items: 16-byte packs of a row, or else single elements.
// A thread's first items stay in its registers and the next ones in shared memory, so only what
// fits in neither is read a second time to be scaled.
#include "gpu/device/block.h"
#include "gpu/kernels/softmax.h"
#include "gpu/kernels/softmax_sums.h"

namespace jax_devops::gpu {

// One thread's part of a line, in items of N elements.
template <class Sum, class T, int N>
class Line {
 public:
  JAX_DEVOPS_DEVICE explicit Line(const LineParams& p) : p_(p) {
    const int column_bits = N > 1 ? 0 : p.column_bits, span_bits = column_bits + p.lane_bits;
    lane_ = (ThreadIndex() >> column_bits) & ((1 << p.lane_bits) - 1);
    int64_t outer = BlockIndex(p.grid) * (p.threads >> span_bits) + (ThreadIndex() >> span_bits);
    bool live = outer < p.groups;
    segment_ = p.segments.Peel(outer);
    int64_t inner = 1, column = 0;
    if constexpr (N == 1) {
      inner = p.inner;
      column =
          (p.column_tiles.Peel(outer) << column_bits) + (ThreadIndex() & ((1 << column_bits) - 1));
      live &= column < inner;
    }
    const int64_t skipped = segment_ * p.segment_length;
    const int64_t length = live ? Min(p.segment_length, p.length - skipped) : 0;
    const int64_t start = (outer * p.length + skipped) * inner + column;
    // Up to N - 1 elements at either end of a row lie outside its aligned packs; each is a lane's.
    const int head = Min<int64_t>(-start & (N - 1), length);
    const int64_t items = u64(length - head) / N, loose = length - items * N;
    loose_ = N > 1 && lane_ < loose ? start + lane_ + (lane_ < head ? 0 : items * N) : -1;
    first_ = start + head + lane_ * N * inner;
    items_ = (items - lane_ + (1 << p.lane_bits) - 1) >> p.lane_bits;
  }

  JAX_DEVOPS_DEVICE void Run() {
    Sum sum;
    const bool is_summed = p_.pass == LinePass::kScaleSegments;
    const int items_to_sum = is_summed ? 0 : items_;
#pragma nounroll
    for (int item = kHeld; item < items_to_sum; item += kStreamed) {
      const auto chunk = Load<kStreamed>(item, items_);
      Add(sum, chunk);
      Keep(item, chunk);
    }
#pragma nounroll
    for (int i = lane_; is_summed && i < int(p_.segments.value); i += 1 << p_.lane_bits) {
      sum.Merge(SegmentSum(i - segment_));
    }
    C loose[kInputs];
    for (int input = 0; input < kInputs; ++input) {
      loose[input] = loose_ < 0 ? Sum::kAbsent : C(Input(input)[loose_]);
    }
    if (N > 1 && !is_summed) sum.template Add<1>([&](int input, int) { return loose[input]; });
    const auto held = Load<kHeld>(0, items_to_sum);
    Add(sum, held);

    const Sum own = sum;
    sum.Share([&](C value, auto combine, int turn) {
      const int columns = 1 << p_.column_bits;
      return BlockReduce(value, combine, columns, columns << p_.lane_bits,
                         DynamicShared<C>() + turn * p_.threads);
    });
    if (p_.pass == LinePass::kSumSegments) {
      if (ThreadIndex() >> p_.column_bits == 0) SegmentSum(0) = sum;
      return;
    }

    if (!is_summed) Store(0, items_, held, sum.Scaler(own));
    const auto scale = sum.Scaler();
    if (loose_ >= 0) static_cast<T*>(p_.arrays.out)[loose_] = T(scale(loose[0], loose[kLast]));
    int item = is_summed ? 0 : kHeld;
#pragma nounroll
    for (; item < Min(kHeld + p_.kept, items_to_sum); ++item)
      Store(item, items_, Kept(item), scale);
#pragma nounroll
    for (; item < items_; item += kReread) Store(item, items_, Load<kReread>(item, items_), scale);
  }

 private:
  using C = Compute<T>;
  static constexpr int kInputs = Sum::kInputs, kLast = kInputs - 1;
  static constexpr int kHeld = HeldItems(sizeof(T), N, kInputs);
  static constexpr int kStreamed = Max(kHeld / 2, 1);
  // What is read again mostly comes from the cache, and needs few loads in flight.
  static constexpr int kReread = Max(kHeld / 4, 1);

  template <int kItems>
  struct Chunk {
    Pack<T, N> of[kInputs][kItems];
  };

  JAX_DEVOPS_DEVICE int64_t Stride() const {
    return N > 1 ? N << p_.lane_bits : p_.inner << p_.lane_bits;
  }
  JAX_DEVOPS_DEVICE const T* Input(int input) const {
    return static_cast<const T*>(p_.arrays.inputs[input]);
  }

  template <int kItems>
  JAX_DEVOPS_DEVICE Chunk<kItems> Load(int item, int end) const {
    Pack<T, N> absent;
    for (T& element : absent.of) element = T(Sum::kAbsent);
    Chunk<kItems> chunk;
    const int64_t at = first_ + item * Stride();
    const T* from[] = {Input(0) + at, Input(kLast) + at};
#pragma unroll
    for (int k = 0; k < kItems; ++k, from[0] += Stride(), from[1] += Stride()) {
      for (int input = 0; input < kInputs; ++input) chunk.of[input][k] = absent;
      if (k >= end - item) continue;
      for (int input = 0; input < kInputs; ++input) chunk.of[input][k] = LoadPack<N>(from[input]);
    }
    return chunk;
  }

  template <int kItems>
  JAX_DEVOPS_DEVICE static void Add(Sum& sum, const Chunk<kItems>& chunk) {
    sum.template Add<kItems * N>(
        [&](int input, int i) { return C(chunk.of[input][i / N][i % N]); });
  }

  template <int kItems, class Scale>
  JAX_DEVOPS_DEVICE void Store(int item, int end, const Chunk<kItems>& chunk, Scale scale) const {
    T* out = static_cast<T*>(p_.arrays.out) + first_ + item * Stride();
#pragma unroll
    for (int k = 0; k < kItems; ++k, out += Stride()) {
      Pack<T, N> pack;
#pragma unroll
      for (int i = 0; i < N; ++i) pack[i] = T(scale(chunk.of[0][k][i], chunk.of[kLast][k][i]));
      if (k < end - item) StorePack(out, pack);
    }
  }

  // Only the largest blocks keep anything. Each thread reads back just what it wrote.
  JAX_DEVOPS_DEVICE T* KeptPlace(int item, int input) const {
    T* places = reinterpret_cast<T*>(DynamicShared<C>() + 2 * kMaxLineThreads);
    return places + (((item - kHeld) * kInputs + input) * kMaxLineThreads + ThreadIndex()) * N;
  }

  JAX_DEVOPS_DEVICE void Keep(int item, const Chunk<kStreamed>& chunk) const {
#pragma unroll
    for (int k = 0; k < kStreamed; ++k) {
      if (k >= kHeld + p_.kept - item) continue;
      for (int input = 0; input < kInputs; ++input)
        StorePack(KeptPlace(item + k, input), chunk.of[input][k]);
    }
  }

  JAX_DEVOPS_DEVICE Chunk<1> Kept(int item) const {
    Chunk<1> chunk;
    for (int input = 0; input < kInputs; ++input)
      chunk.of[input][0] = LoadPack<N>(KeptPlace(item, input));
    return chunk;
  }

  // A line that is cut has a block for each segment; this is the sum of the one `ahead` of ours.
  JAX_DEVOPS_DEVICE Sum& SegmentSum(int ahead) const {
    const int column = ThreadIndex() & ((1 << p_.column_bits) - 1);
    return static_cast<Sum*>(
        p_.segment_sums)[((int(BlockIndex(p_.grid)) + ahead) << p_.column_bits) + column];
  }

  const LineParams& p_;
  int lane_, segment_, items_;
  int64_t first_, loose_;
};

#define JAX_DEVOPS_LINES(name, Sum, T, N)                             \
  JAX_DEVOPS_KERNEL(kMaxLineThreads) name##_##T(const LineParams p) { \
    Line<Sum<Compute<T>>, T, N>(p).Run();                             \
  }
#define JAX_DEVOPS_KERNELS(T)                                          \
  JAX_DEVOPS_LINES(softmax_rows, SoftmaxSum, T, kPackSize<T>)          \
  JAX_DEVOPS_LINES(softmax_columns, SoftmaxSum, T, 1)                  \
  JAX_DEVOPS_LINES(softmax_grad_rows, SoftmaxGradSum, T, kPackSize<T>) \
  JAX_DEVOPS_LINES(softmax_grad_columns, SoftmaxGradSum, T, 1)
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_KERNELS)

}  // namespace jax_devops::gpu
