#include "gpu/kernels/softmax.h"

#include <algorithm>
#include <bit>

#include "gpu/launch.h"
#include "gpu/runtime/device.h"

namespace jax_devops::gpu {
namespace {

// From this many packs on, a row keeps eight lanes and half of their registers busy.
constexpr int kShortestRowPacks = 32;
// Rows of whole 16-bit packs beat slabs from this length on.
constexpr int kShortestEvenRow = 128;
// Blocks of short lines are filled up to this size with more lines.
constexpr int kLeastThreads = 128;
// 32 neighbouring columns make an access of 64 to 256 bytes.
constexpr int kColumnBits = 5;
// A second launch pays only for lines this many times what a block's registers hold.
constexpr int kLeastChunksToSplit = 4;
// The room for one segment's sum: two float64.
constexpr int kSumBytes = 16;

int CeilLog2(int64_t n) { return std::bit_width(static_cast<uint64_t>(n - 1)); }

struct Problem : ops::SoftmaxShape {
  std::string name;
  SoftmaxArrays arrays;
  int inputs;

  int bytes() const { return SizeOf(dtype); }
  int pack_size() const { return 16 / bytes(); }
  bool is_short() const {
    const int least = kShortestRowPacks * pack_size();
    return length < (length % pack_size() ? least : Min(least, kShortestEvenRow));
  }
  bool aligned() const { return Alignment({arrays.inputs[0], arrays.inputs[1], arrays.out}) == 16; }
  std::string Named(const char* walk) const { return name + walk + Suffix(dtype); }
};

// A tile must start on a pack, which any pack_size() slabs do.
bool FitsSlabs(const Problem& op) {
  return op.aligned() && op.is_short() && op.inner < (1 << kColumnBits) &&
         op.length * op.inner * op.pack_size() <= SlabTile(op.bytes());
}

void RunSlabs(const Problem& op, const Stream& stream) {
  const int slab = op.length * op.inner,
            lane_bits = CeilLog2(CeilDiv(op.length, SlabTile(op.bytes()) / kSlabThreads));
  // Whole rounds of the block's threads over the lines, where the tile has room for one.
  const int fitting = SlabTile(op.bytes()) / slab,
            per_round = Max<int>((kSlabThreads >> lane_bits) / op.inner, 1);
  const int slabs = Max(fitting - (fitting < per_round ? 0 : fitting % per_round), op.pack_size());
  const int tile = (slabs - slabs % op.pack_size()) * slab;
  const int64_t count = op.outer * slab;
  Launch(stream, {"softmax_slabs", op.Named("_slabs_")}, {CeilDiv(count, tile), kSlabThreads},
         SlabParams{{},
                    op.arrays,
                    count,
                    tile,
                    static_cast<int>(op.length),
                    lane_bits,
                    Divisor(op.inner),
                    Divisor(op.length)});
}

void RunLines(const Problem& op, const Stream& stream) {
  const Device& device = DeviceOf(stream);
  const bool rows = op.inner == 1 && op.aligned() && !op.is_short();
  const int item = rows ? op.pack_size() : 1;
  const int held = HeldItems(op.bytes(), item, op.inputs);

  LineParams p{};
  p.arrays = op.arrays, p.length = op.length, p.inner = op.inner;
  // As few lanes as hold the line. A row needs a lane for each element outside its packs.
  const int least_bits = !rows ? 0 : item == 8 && op.length % item ? 4 : 3;
  const int most_bits = CeilLog2(kMaxLineThreads) - Min(CeilLog2(op.inner), kColumnBits);
  p.lane_bits = std::clamp(CeilLog2(CeilDiv(op.length / item, held)), least_bits, most_bits);
  p.column_bits = Min(CeilLog2(op.inner), Max(CeilLog2(kLeastThreads) - p.lane_bits, kColumnBits));
  const int span = 1 << (p.column_bits + p.lane_bits);
  p.threads = Max(span, kLeastThreads);
  const int64_t column_tiles = CeilDiv(op.inner, 1 << p.column_bits),
                whole_groups = op.outer * column_tiles;
  p.column_tiles = WideDivisor(column_tiles);

  const int64_t round_length = int64_t{item} << p.lane_bits, chunk_length = round_length * held;
  const int64_t line_chunks = CeilDiv(op.length, chunk_length);
  const int64_t room = stream.workspace_bytes / kSumBytes / (whole_groups << p.column_bits);
  const int64_t wanted =
      line_chunks < kLeastChunksToSplit ? 1 : device.compute_units / whole_groups;
  const int64_t cuts = Max<int64_t>(std::min({wanted, line_chunks, room}), 1);
  p.segment_length = cuts == 1 ? op.length : CeilDiv(line_chunks, cuts) * chunk_length;
  const int64_t segments = CeilDiv(op.length, p.segment_length);
  p.segments = WideDivisor(segments);
  p.groups = whole_groups * segments;
  p.segment_sums = stream.workspace;
  const int64_t rounds = CeilDiv(p.segment_length / item, 1 << p.lane_bits);

  const int scratch = 2 * p.threads * SizeOf(ComputeType(op.dtype));
  const int round_bytes = p.threads * item * op.bytes() * op.inputs;
  if (segments == 1) {
    p.kept = std::clamp<int64_t>(rounds - held, 0, (device.shared_bytes - scratch) / round_bytes);
  }
  const Kernel kernel{"softmax_lines", op.Named(rows ? "_rows_" : "_columns_")};
  const LaunchShape shape{CeilDiv(p.groups, p.threads / span), p.threads,
                          scratch + p.kept * round_bytes};
  if (segments > 1) {
    p.pass = LinePass::kSumSegments;
    Launch(stream, kernel, shape, p);
    p.pass = LinePass::kScaleSegments;
  }
  Launch(stream, kernel, shape, p);
}

void RunProblem(const Problem& op, const Stream& stream) {
  FitsSlabs(op) ? RunSlabs(op, stream) : RunLines(op, stream);
}

}  // namespace

void Run(const ops::Softmax& op, const Stream& stream) {
  RunProblem({op, "softmax", {{op.x, op.x}, op.y}, 1}, stream);
}

void Run(const ops::SoftmaxGrad& op, const Stream& stream) {
  RunProblem({op, "softmax_grad", {{op.y, op.dy}, op.dx}, 2}, stream);
}

}  // namespace jax_devops::gpu
