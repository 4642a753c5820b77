// Correlations as products. One index runs over pixels (image, y, x), one over the window (tap y,
// tap x, channel) and one over filters. For outputs the window is summed; for weights the pixels.
#include <cstdlib>

#include "gpu/launchers/product/correlation.h"
#include "gpu/launchers/product/plan.h"

namespace jax_devops::gpu::product {
namespace {

// One of x's two indices.
struct GatherIndex {
  Digits<int64_t> sizes, offset, y, x;
  int64_t count() const { return sizes.first * sizes.middle * sizes.last; }
};

// A digit that is always 0 has no step, however large its stride.
int64_t Step(int64_t count, int64_t step) { return count > 1 ? step : 0; }

GatherIndex Pixels(const Correlation& c) {
  const int64_t down = Step(c.down.output, c.down.stride);
  const int64_t across = Step(c.across.output, c.across.stride);
  return {{c.x[kOuter].size, c.down.output, c.across.output},
          {c.x[kOuter].stride, down * c.x[kY].stride, across * c.x[kX].stride},
          {0, down, 0},
          {0, 0, across}};
}

GatherIndex Window(const Correlation& c) {
  const int64_t down = Step(c.down.taps, c.down.dilation);
  const int64_t across = Step(c.across.taps, c.across.dilation);
  return {{c.down.taps, c.across.taps, c.x[kChannel].size},
          {down * c.x[kY].stride, across * c.x[kX].stride, c.x[kChannel].stride},
          {down, 0, 0},
          {0, across, 0}};
}

// A product with everything but its tiles.
struct Implicit {
  Product product{};
  GatherIndex rows, terms;
  Digits<int64_t> b_terms;
  int64_t b_column;
  bool packed;  // Whether A and B allow 16-byte loads.
};

// The fast kernels count in 32 bits, with room for a tile's overhang and for sums of positions.
bool FitsIn32Bits(const Correlation& c, const Product& product) {
  const auto extent = [](const ConvAxis& s) {
    return s.input + std::abs(s.start) + (s.output - 1) * s.stride +
           (s.taps - 1) * std::abs(s.dilation);
  };
  return Max(product.m, product.k) < INT32_MAX - (1 << 16) &&
         Max(extent(c.down), extent(c.across)) < 1 << 29;
}

template <class Index>
void LaunchWith(std::initializer_list<TileKind> kinds, const Implicit& implicit,
                const Correlation& c, Workspace workspace, const Stream& stream) {
  const auto narrow = [](const Digits<int64_t>& d) {
    return Digits<Index>{Index(d.first), Index(d.middle), Index(d.last)};
  };
  const auto& [product, rows, terms, b_terms, b_column, packed] = implicit;
  const Gather<Index> gather{
      .rows = RadixOf<Index>(rows.sizes.middle, rows.sizes.last),
      .terms = RadixOf<Index>(terms.sizes.middle, terms.sizes.last),
      .a_rows = {rows.offset, narrow(rows.y), narrow(rows.x)},
      .a_terms = {terms.offset, narrow(terms.y), narrow(terms.x)},
      .y = Index(c.down.start),
      .x = Index(c.across.start),
      .origin = c.down.start * c.x[kY].stride + c.across.start * c.x[kX].stride,
      .height = Index(c.down.input),
      .width = Index(c.across.input),
      .b_terms = b_terms,
      .b_column = b_column};
  const Problem problem{.dtype = c.x.dtype,
                        .m = product.m,
                        .n = product.n,
                        .k = product.k,
                        .examples = product.batch.count,
                        .rows_fastest = product.out.rows_fastest};
  const Tiling tiling = ChooseTiling(problem, kinds, /*may_transpose=*/false, workspace, stream);
  LaunchProduct("conv", GatherProduct<Index>{product, gather}, c.x.dtype, tiling, workspace,
                stream);
}

void LaunchImplicit(Implicit& implicit, const Correlation& c, Workspace workspace,
                    const Stream& stream) {
  implicit.product.a = c.x.data;
  implicit.product.m = implicit.rows.count();
  implicit.product.k = implicit.terms.count();
  if (implicit.packed && c.x.dtype != Dtype::kF64 && FitsIn32Bits(c, implicit.product)) {
    LaunchWith<int32_t>({TileKind::kLarge, TileKind::kSmall}, implicit, c, workspace, stream);
  } else {
    LaunchWith<int64_t>({TileKind::kPlain}, implicit, c, workspace, stream);
  }
}

// Joins `outer` to `inner` if it continues it.
void Join(Axis& outer, Axis& inner) {
  if (inner.size == 1) return std::swap(outer, inner);
  if (outer.size > 1 && outer.stride != inner.size * inner.stride) return;
  inner.size *= outer.size;
  outer = {};
}

// The rows of the result have the digits `rows`, of which the last counts to `last_size` in the
// product: more than the result has, if the channels were padded.
Output OutputOf(Tensor result, std::array<AxisName, 3> rows, int64_t last_size, AxisName columns) {
  Axis &first = result[rows[0]], &middle = result[rows[1]], &last = result[rows[2]];
  const bool padded = last_size != last.size;
  if (!padded) {
    Join(middle, last);
    Join(first, middle);
    Join(middle, last);
    last_size = last.size;
  }
  Output out{};
  out.data = const_cast<void*>(result.data);
  out.alpha = out.beta = 1;
  out.linear_rows = !padded && first.size == 1 && middle.size == 1;
  out.rows_fastest = result[columns].stride != 1 || result[columns].size == 1;
  out.packed = result.IsPacked(out.rows_fastest ? rows[2] : columns);
  out.row_radix = RadixOf(middle.size, last_size);
  out.row_steps = {first.stride, middle.stride, last.stride};
  out.last_limit = last.size;
  out.column_stride = result[columns].stride;
  return out;
}

// In a pointwise convolution of planes, the product's rows are neighbours in x as it lies.
bool HasPackedPixels(const Correlation& c) {
  const auto pointwise = [](const ConvAxis& s) {
    return s.taps == 1 && s.start == 0 && s.stride == 1 && s.input == s.output;
  };
  Tensor x = c.x;
  Join(x[kY], x[kX]);
  return pointwise(c.down) && pointwise(c.across) && x[kY].size == 1 && x.IsPacked(kX);
}

bool HasPackedWeights(const Correlation& c) {
  return c.w.IsPacked(kChannel) || c.w.IsPacked(kOuter);
}

// Repacks the tensors that are not null, either all or none.
void RepackAll(std::initializer_list<Tensor*> tensors, Workspace& workspace, const Stream& stream) {
  int64_t bytes = 0;
  for (const Tensor* tensor : tensors) {
    if (tensor && (tensor->empty() || tensor->dtype == Dtype::kF64)) return;
    if (tensor) bytes += RepackedBytes(*tensor);
  }
  if (bytes > workspace.bytes()) return;
  for (Tensor* tensor : tensors) {
    if (tensor) *tensor = Repack(*tensor, workspace, stream);
  }
}

}  // namespace

void RepackInputs(Correlation& c, Workspace& workspace, const Stream& stream) {
  // Padding must reach both, since they share the summed index.
  const bool pad = c.x[kChannel].size % c.x.pack_size() != 0;
  const bool x_fits = c.x.IsPacked(kChannel) || HasPackedPixels(c);
  RepackAll({pad || !x_fits ? &c.x : nullptr, pad || !HasPackedWeights(c) ? &c.w : nullptr},
            workspace, stream);
}

void ImplicitOutputs(const Correlation& c, Workspace workspace, const Stream& stream) {
  const bool by_pixels = HasPackedPixels(c);
  Implicit implicit{.rows = Pixels(c),
                    .terms = Window(c),
                    .b_terms = {c.w[kY].stride, c.w[kX].stride, c.w[kChannel].stride},
                    .b_column = c.w[kOuter].stride,
                    .packed = (by_pixels || c.x.IsPacked(kChannel)) && HasPackedWeights(c)};
  Product& p = implicit.product;
  p.b = c.w.data;
  p.n = c.w[kOuter].size;
  p.a_major = c.x[kChannel].stride == 1 && !by_pixels ? Major::kDepth : Major::kOuter;
  p.b_major = c.w[kOuter].stride == 1 && !c.w.IsPacked(kChannel) ? Major::kOuter : Major::kDepth;
  p.out = OutputOf(c.y, {kOuter, kY, kX}, c.across.output, kChannel);
  p.out.c = c.bias.data;
  p.out.c_column = 1;
  p.out.residual = c.residual.data;
  p.out.residual_steps = p.out.row_steps;
  p.out.residual_column = p.out.column_stride;
  p.out.activation = c.activation;
  p.out.packed &= Alignment({c.bias.data, c.residual.data}) == 16;
  const int64_t group = c.y[kGroup].stride;
  p.batch.Add(c.x[kGroup].size, {c.x[kGroup].stride, c.w[kGroup].stride, p.n, group, group});
  AddBatch(p.batch, c.x, c.w, c.bias, c.residual, c.y);
  LaunchImplicit(implicit, c, workspace, stream);
}

void ImplicitWeights(Correlation c, Workspace workspace, const Stream& stream) {
  RepackAll({c.x.IsPacked(kChannel) ? nullptr : &c.x, c.y.IsPacked(kChannel) ? nullptr : &c.y},
            workspace, stream);
  Implicit implicit{.rows = Window(c),
                    .terms = Pixels(c),
                    .b_terms = {c.y[kOuter].stride, c.y[kY].stride, c.y[kX].stride},
                    .b_column = c.y[kChannel].stride,
                    .packed = c.x.IsPacked(kChannel) && c.y.IsPacked(kChannel)};
  Product& p = implicit.product;
  p.b = c.y.data;
  p.n = c.w[kOuter].size;
  p.a_major = c.x[kChannel].stride == 1 ? Major::kOuter : Major::kDepth;
  p.b_major = c.y[kChannel].stride == 1 ? Major::kOuter : Major::kDepth;
  p.out = OutputOf(c.w, {kY, kX, kChannel}, c.x[kChannel].size, kOuter);
  p.batch.Add(c.x[kGroup].size, {c.x[kGroup].stride, c.y[kGroup].stride, 0, 0, c.w[kGroup].stride});
  AddBatch(p.batch, c.x, c.y, Tensor(), Tensor(), c.w);
  LaunchImplicit(implicit, c, workspace, stream);
}

}  // namespace jax_devops::gpu::product
