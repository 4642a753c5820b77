#include <bit>
#include <utility>

#include "gpu/launchers/product/correlation.h"
#include "gpu/launchers/product/plan.h"

namespace jax_devops::gpu::product {
namespace {

// The weights' gradient is split until every compute unit has this many blocks, as long as each
// thread keeps this many pixels to outweigh the block's final sum.
constexpr int64_t kBlocksPerUnit = 6, kThreadPixels = 8;
// With channels last, this many neighbouring threads read neighbouring channels.
constexpr uint64_t kMostLanes = 32;

Strides StridesOf(const Tensor& t) {
  return {t[kOuter].stride, t[kGroup].stride, t[kZ].stride,
          t[kY].stride,     t[kX].stride,     t[kChannel].stride};
}

bool ChannelsLast(const Tensor& image) {
  return image[kChannel].stride == 1 && image[kGroup].stride == image[kChannel].size;
}

// A thread takes several rows, and a line has one. So the line stands upright, or, where threads
// are neighbours along it, the images become the rows.
void GiveRows(Correlation& c) {
  const AxisName rows = ChannelsLast(c.y) ? kX : kOuter;
  for (Tensor* image : {&c.x, &c.y, &c.residual}) std::swap((*image)[kY], (*image)[rows]);
  if (rows == kX) {
    std::swap(c.w[kY], c.w[kX]);
    std::swap(c.down, c.across);
  } else {
    c.down.input = c.down.output = c.y[kY].size;
    c.down.stride = 1;
  }
}

}  // namespace

void DepthwiseOutputs(Correlation c, const Stream& stream) {
  if (IsUnit(c.down)) GiveRows(c);
  const Dtype dtype = c.x.dtype;
  const int64_t filters = c.w[kOuter].size;
  const bool packed = dtype != Dtype::kF64 && filters == 1 && c.w[kChannel].size == 1 &&
                      c.x.IsPacked(kGroup) && c.w.IsPacked(kGroup) && c.y.IsPacked(kGroup) &&
                      c.residual.IsPackedOrShared(kGroup) && Alignment({c.bias.data}) == 16;
  const int64_t planes = c.y[kGroup].size * filters / (packed ? c.y.pack_size() : 1);
  const int64_t rows = CeilDiv(c.down.output, DepthwiseRows(packed)), columns = c.across.output;
  const bool channels_last = packed || ChannelsLast(c.y);
  DepthwiseParams p{.grid = {},
                    .x = c.x.data,
                    .w = c.w.data,
                    .bias = c.bias.data,
                    .residual = c.residual.data,
                    .y = const_cast<void*>(c.y.data),
                    .x_strides = StridesOf(c.x),
                    .w_strides = StridesOf(c.w),
                    .y_strides = StridesOf(c.y),
                    .residual_strides = StridesOf(c.residual),
                    .deep = c.deep,
                    .down = c.down,
                    .across = c.across,
                    .channels = c.w[kChannel].size,
                    .filters = WideDivisor(filters),
                    .activation = c.activation,
                    .channels_last = channels_last,
                    .radix = channels_last ? RadixOf(columns, planes) : RadixOf(rows, columns),
                    .image_threads = planes * rows * columns,
                    .image_blocks = WideDivisor(CeilDiv(planes * rows * columns, kThreads)),
                    .frames = WideDivisor(c.deep.output),
                    .batch = {}};
  // The kernel reads row 0 in place of padding, so it must not look at an image without rows.
  if (c.x.empty()) p.down.taps = 0;
  p.batch.Add(c.x[kOuter].size,
              {c.x[kOuter].stride, 0, 0, c.residual[kOuter].stride, c.y[kOuter].stride});
  AddBatch(p.batch, c.x, c.w, c.bias, c.residual, c.y);
  Launch(stream, {"depthwise", (packed ? "depthwise_packed_" : "depthwise_") + Suffix(dtype)},
         {p.batch.count * c.deep.output * int64_t(p.image_blocks.value), kThreads}, p);
}

void DepthwiseWeights(const Correlation& c, Workspace workspace, const Stream& stream) {
  const Dtype dtype = c.x.dtype;
  DepthwiseGradParams p{};
  p.x = c.x.data;
  p.dy = c.y.data;
  p.dw = const_cast<void*>(c.w.data);
  p.x_strides = StridesOf(c.x);
  p.dy_strides = StridesOf(c.y);
  p.dw_strides = StridesOf(c.w);
  p.deep = c.deep;
  p.down = c.down;
  p.across = c.across;
  p.pixel_radix = RadixOf(c.deep.output, c.down.output, c.across.output);
  p.pixels = c.pixels();
  p.plane_radix = RadixOf(c.w[kChannel].size, c.w[kOuter].size);
  p.planes = c.w[kGroup].size * c.w[kChannel].size * c.w[kOuter].size;
  p.weights = p.planes * c.taps();
  const int64_t lanes = ChannelsLast(c.x) ? Min(std::bit_ceil<uint64_t>(p.planes), kMostLanes) : 1;
  p.lane_bits = std::countr_zero<uint64_t>(lanes);
  AddBatch(p.batch, c.x, c.y, c.w);
  p.blocks.Add(CeilDiv(c.across.taps, kPatch), {0, 0, 0, kPatch, 0});
  p.blocks.Add(CeilDiv(c.down.taps, kPatch), {0, 0, kPatch, 0, 0});
  p.blocks.Add(c.deep.taps, {0, 1, 0, 0, 0});
  p.blocks.Add(CeilDiv(p.planes, lanes), {lanes, 0, 0, 0, 0});

  const int64_t wanted =
      CeilDiv(kBlocksPerUnit * DeviceOf(stream).compute_units, p.blocks.count * p.batch.count);
  const int64_t split_bytes = p.batch.count * p.weights * SizeOf(ComputeType(dtype));
  const int64_t useful = Max<int64_t>(p.pixels / (kThreads / lanes * kThreadPixels), 1);
  const int64_t splits =
      ChooseDepthwise(Max<int64_t>(Min(Min(wanted, workspace.bytes() / split_bytes), useful), 1),
                      Min(useful, MostSplits(dtype, split_bytes, workspace)), stream);
  if (splits > 1 && stream.planner.forced_path) workspace.Reserve(splits * split_bytes);
  p.splits = WideDivisor(splits);
  p.split_pixels = CeilDiv(p.pixels, splits);
  p.partials = splits > 1 ? workspace.data() : nullptr;
  p.blocks.Add(splits * p.batch.count, {0, 0, 0, 0, 1});
  const char* kernel = IsUnit(c.deep) ? "depthwise_grad_" : "depthwise_grad3d_";
  Launch(stream, {"depthwise", kernel + Suffix(dtype)}, {p.blocks.count, kThreads}, p);

  // To the pass that adds the splits, each example's weights are one row.
  Product sum{};
  sum.m = 1;
  sum.n = sum.partial_pitch = p.weights;
  sum.splits = p.splits;
  sum.partials = p.partials;
  sum.out.data = p.dw;
  sum.out.alpha = 1;
  sum.out.linear_rows = true;
  sum.out.column_stride = 1;
  sum.batch.Add(p.batch.count, {0, 0, 0, 0, p.weights});
  SumPartials(sum, dtype, stream);
}

}  // namespace jax_devops::gpu::product
