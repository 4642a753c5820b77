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
// The workspace has room for a segment on each of this many compute units, more than any GPU has.
constexpr int64_t kMostUnits = 512;

enum PathIndex { kSlabs, kRows, kColumns };

int CeilLog2(int64_t n) { return std::bit_width(static_cast<uint64_t>(n - 1)); }

struct Problem : ops::AxisShape {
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

// How blocks cover whole lines.
struct Lines {
  LineParams params;
  int item, held;  // The elements of one access, and the accesses that a thread's registers hold.
  int64_t groups, chunk_length, chunks;

  int64_t segment_bytes() const { return (groups << params.column_bits) * kSumBytes; }
  int64_t MostCuts(int64_t workspace_bytes) const {
    return Max<int64_t>(std::min({chunks, kMostUnits / groups, workspace_bytes / segment_bytes()}),
                        1);
  }
};

Lines LinesOf(const Problem& op, bool rows) {
  const int item = rows ? op.pack_size() : 1;
  const int held = HeldItems(op.bytes(), item, op.inputs);

  LineParams p{};
  p.arrays = op.arrays, p.length = op.length, p.inner = op.inner;
  // As few lanes as hold the line. A row needs a lane for each element outside its packs.
  const int least_bits = !rows ? 0 : item == 8 && op.length % item ? 4 : 3;
  const int most_bits = CeilLog2(kMaxLineThreads) - Min(CeilLog2(op.inner), kColumnBits);
  p.lane_bits = std::clamp(CeilLog2(CeilDiv(op.length / item, held)), least_bits, most_bits);
  p.column_bits = Min(CeilLog2(op.inner), Max(CeilLog2(kLeastThreads) - p.lane_bits, kColumnBits));
  p.threads = Max(1 << (p.column_bits + p.lane_bits), kLeastThreads);
  const int64_t column_tiles = CeilDiv(op.inner, 1 << p.column_bits);
  p.column_tiles = WideDivisor(column_tiles);
  const int64_t chunk_length = (int64_t{item} << p.lane_bits) * held;
  return {.params = p,
          .item = item,
          .held = held,
          .groups = op.outer * column_tiles,
          .chunk_length = chunk_length,
          .chunks = CeilDiv(op.length, chunk_length)};
}

void RunLines(const Problem& op, const Lines& lines, int64_t cuts, const Stream& stream) {
  const Device& device = DeviceOf(stream);
  LineParams p = lines.params;
  const int item = lines.item, span = 1 << (p.column_bits + p.lane_bits);
  p.segment_length = cuts == 1 ? op.length : CeilDiv(lines.chunks, cuts) * lines.chunk_length;
  const int64_t segments = CeilDiv(op.length, p.segment_length);
  p.segments = WideDivisor(segments);
  p.groups = lines.groups * segments;
  p.segment_sums = stream.workspace;
  const int64_t rounds = CeilDiv(p.segment_length / item, 1 << p.lane_bits);

  const int scratch = 2 * p.threads * SizeOf(ComputeType(op.dtype));
  const int round_bytes = p.threads * item * op.bytes() * op.inputs;
  if (segments == 1) {
    p.kept =
        std::clamp<int64_t>(rounds - lines.held, 0, (device.shared_bytes - scratch) / round_bytes);
  }
  const Kernel kernel{"softmax_lines", op.Named(item > 1 ? "_rows_" : "_columns_")};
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
  const Planner& planner = stream.planner;
  const bool fits_slabs = FitsSlabs(op),
             fits_rows = op.inner == 1 && op.aligned() && !op.is_short();
  const bool rows = fits_rows && !planner.Forces("columns");
  const Lines lines = LinesOf(op, rows);
  const int64_t most = lines.MostCuts(stream.workspace_bytes);
  const bool is_long = lines.chunks >= kLeastChunksToSplit;
  const int64_t wanted = is_long ? DeviceOf(stream).compute_units / lines.groups : 1;
  const Plan plan = planner.Choose(
      {{"slabs", fits_slabs}, {"rows", rows ? most : 0}, {"columns", rows ? 0 : most}},
      fits_slabs ? Plan{kSlabs}
                 : Plan{rows ? kRows : kColumns, std::clamp<int64_t>(wanted, 1, most)});
  if (plan.path == kSlabs) return RunSlabs(op, stream);
  if (is_long && most > 1) planner.BudgetSplits(most * lines.segment_bytes());
  if (planner.forced_path && plan.splits > 1) planner.Reserve(plan.splits * lines.segment_bytes());
  RunLines(op, lines, plan.splits, stream);
}

}  // namespace

void Run(const ops::Softmax& op, const Stream& stream) {
  RunProblem({op, "softmax", {{op.x, op.x}, op.y}, 1}, stream);
}

void Run(const ops::SoftmaxGrad& op, const Stream& stream) {
  RunProblem({op, "softmax_grad", {{op.y, op.dy}, op.dx}, 2}, stream);
}

}  // namespace jax_devops::gpu
