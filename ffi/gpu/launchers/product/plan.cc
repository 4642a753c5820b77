#include "gpu/launchers/product/plan.h"

#include <limits>

namespace jax_devops::gpu::product {
namespace {

// A rough model of a compute unit, in cycles. It has only to rank a few plans.
constexpr double kMatrixProductsPerCycle = 1600, kPlainProductsPerCycle = 128;
constexpr double kBytesPerCycle = 50;
constexpr double kResultsPerCycle = 8;
constexpr double kBlockCycles = 1500;   // Until a block's first tile has arrived.
constexpr double kLaunchCycles = 4000;  // Of the kernel that adds the partial sums.

// Blocks of one band share the columns of B. With eight rows, the blocks that run together cover a
// patch that is about square.
constexpr int64_t kBandHeight = 8;

// Partial sums are stored in whole packs of results.
int64_t PartialPitch(int64_t fast_size) { return CeilDiv(fast_size, 8) * 8; }

double SplitBytes(const Problem& p) {
  return double(p.examples) * (p.rows_fastest ? p.n : p.m) *
         PartialPitch(p.rows_fastest ? p.m : p.n) * SizeOf(ComputeType(p.dtype));
}

double Cycles(const Problem& problem, const Plan& plan, int64_t tiles, const Device& device) {
  const TileShape& tile = plan.tile;
  const int bytes = SizeOf(problem.dtype);
  const bool matrix = bytes == 2 && device.family != Family::kRdna2;
  const double area = tile.rows * tile.columns;
  const double per_term = area / (matrix ? kMatrixProductsPerCycle : kPlainProductsPerCycle) +
                          (tile.rows + tile.columns) * bytes / kBytesPerCycle;
  const double block = plan.split_terms * per_term + area / kResultsPerCycle + kBlockCycles;
  // A block that was meant to have a neighbour leaves some latency unhidden when alone.
  const double in_turn =
      Max<double>(CeilDiv(tiles * plan.splits, device.compute_units), 0.5 + 0.5 * tile.resident);
  if (plan.splits == 1) return in_turn * block;
  return in_turn * block + kLaunchCycles +
         4 * plan.splits * SplitBytes(problem) / (kBytesPerCycle * device.compute_units);
}

}  // namespace

Plan ChoosePlan(const Problem& problem, std::initializer_list<TileKind> kinds, const Device& device,
                int64_t workspace_bytes) {
  const int64_t most_splits = Max(1., workspace_bytes / SplitBytes(problem));
  Plan best{};
  best.cycles = std::numeric_limits<double>::infinity();
  for (const TileKind kind : kinds) {
    const TileShape tile = ShapeOf(kind, SizeOf(problem.dtype), device.family);
    if (SharedBytes(tile, SizeOf(problem.dtype)) > device.shared_bytes) continue;
    const int64_t tiles =
        CeilDiv(problem.m, tile.rows) * CeilDiv(problem.n, tile.columns) * problem.examples;
    const int64_t steps = Max<int64_t>(CeilDiv(problem.k, tile.depth), 1);
    // No split, and those that give every compute unit up to four blocks.
    for (int64_t blocks = 0; blocks <= 4; ++blocks) {
      const int64_t wanted =
          Min(Max<int64_t>(blocks * device.compute_units / tiles, 1), most_splits);
      const int64_t split_steps = CeilDiv(steps, wanted);
      Plan plan{kind, tile, CeilDiv(steps, split_steps), split_steps * tile.depth, 0};
      plan.cycles = Cycles(problem, plan, tiles, device);
      if (plan.cycles < best.cycles) best = plan;
    }
  }
  return best;
}

LaunchShape Divide(Product& product, Dtype dtype, const Plan& plan, Workspace workspace) {
  const int64_t row_tiles = CeilDiv(product.m, plan.tile.rows);
  const int64_t column_tiles = CeilDiv(product.n, plan.tile.columns);
  const int64_t bands = CeilDiv(row_tiles, kBandHeight), height = CeilDiv(row_tiles, bands);
  product.band_height = WideDivisor(height);
  product.column_tiles = WideDivisor(column_tiles);
  product.bands = WideDivisor(bands);
  product.splits = WideDivisor(plan.splits);
  product.split_terms = plan.split_terms;
  product.partials = plan.splits > 1 ? workspace.Take(workspace.bytes()) : nullptr;
  product.partial_pitch = PartialPitch(product.out.rows_fastest ? product.m : product.n);
  return {height * column_tiles * bands * plan.splits * product.batch.count, kThreads,
          SharedBytes(plan.tile, SizeOf(dtype))};
}

void SumPartials(const Product& product, Dtype dtype, const Stream& stream) {
  if (!product.partials) return;
  const bool by_rows = product.out.rows_fastest;
  const SumParams params{product, WideDivisor(by_rows ? product.m : product.n),
                         WideDivisor(by_rows ? product.n : product.m)};
  Launch(stream, {"product_passes", "sum_partials_" + Suffix(dtype)},
         {CeilDiv(product.batch.count * product.m * product.n, kThreads), kThreads}, params);
}

std::string KernelName(std::string_view module, TileKind kind, Dtype dtype) {
  constexpr const char* kNames[] = {"_large_", "_small_", "_skinny_", "_plain_"};
  return std::string(module) + kNames[static_cast<int>(kind)] + Suffix(dtype);
}

}  // namespace jax_devops::gpu::product
