// conv and conv_transpose. A window beyond the limits of CANN's Convolution is a sum over its taps,
// each a convolution of one pixel.
#include <algorithm>

#include "ascend/launch.h"
#include "ascend/launch/padding.h"
#include "ascend/launch/steps.h"

namespace jax_devops::ascend {
namespace {

// Convolution's limits: for H and W in 3-D, for D, and when it is transposed.
constexpr int64_t kMaxKernel3d = 511, kMaxStride3d = 63, kMaxDilation = 255;
constexpr int64_t kMaxDepthStep = 1'000'000, kMaxTransposedSpan = 255;

bool FitsForward(const ops::Window& window) {
  const auto fits = [](const ops::WindowAxis& axis) {
    return axis.kernel <= kMaxKernel3d && axis.stride <= kMaxStride3d &&
           axis.dilation <= kMaxDilation;
  };
  return window.rank < 3 || (fits(window.h) && fits(window.w) &&
                             std::max(window.d.stride, window.d.dilation) <= kMaxDepthStep);
}

bool FitsTransposed(const ops::Window& window) {
  const auto fits = [](const ops::WindowAxis& axis) {
    return Span(axis) <= kMaxTransposedSpan && axis.dilation <= kMaxDilation;
  };
  // The second is in Huawei's source, though not on the operator's page.
  return FitsForward(window) && window.d.stride <= window.d.kernel &&
         std::ranges::all_of(AxesOf(window), fits);
}

// One example of the images that the window slides over.
Array InputsOf(const ops::ConvShape& op, const void* data, int64_t offset) {
  const Dims dims = Joined({op.images, op.channels}, Each(op.window, &ops::WindowAxis::input));
  return ImagesOf(data, op.dtype, dims, op.channels_last, offset);
}

Array OutputsOf(const ops::ConvShape& op, const void* data, int64_t offset) {
  const Dims dims = Joined({op.images, op.filters}, Each(op.window, &ops::WindowAxis::output));
  return ImagesOf(data, op.dtype, dims, op.channels_last, offset);
}

// The weights in either layout, seen as [filters, channels / groups, kernel...].
Array WeightsOf(const ops::ConvShape& op, const void* data, int64_t offset) {
  const int64_t depth = op.channels / op.groups;
  const Dims kernel = Each(op.window, &ops::WindowAxis::kernel);
  const Array first = Array::Dense(data, op.dtype, Joined({op.filters, depth}, kernel), offset);
  if (!op.channels_last) return first;
  Dims strides = Joined({1, op.filters}, DenseStrides(Joined(kernel, {depth * op.filters})));
  strides.pop_back();
  return first.View(first.dims, strides);
}

Array ResidualOf(const ops::Conv& op, const Dims& dims, int64_t offset) {
  const auto [image, channel, d, h, w] = op.residual_strides;
  const Dims spatial = op.window.rank == 3 ? Dims{d, h, w} : Dims{h, w};
  return Array{op.residual, op.dtype, dims, Joined({image, channel}, spatial), offset}.Unrepeated();
}

// What a sum starts from: the bias or else 0, ready to broadcast to `images`.
Array Start(Queue& queue, const Array& bias, Dtype dtype, const Array& images) {
  if (!bias) return Bits(queue, dtype, 0);
  return bias.Reshape(Joined(bias.dims, Dims(images.dims.size() - 2, 1)));
}

// CANN's operator, which fills y.
struct Convolver {
  Queue& queue;
  int64_t groups;
  bool transposed;

  void operator()(const Array& x, const Array& w, const Array& bias, const PlainWindow& window,
                  const Array& y) const {
    const size_t rank = window.stride.size();
    const acl::Format format = rank == 3 ? acl::Format::kNcdhw : acl::Format::kNchw;
    queue.Call(acl::kConvolution, x.As(format), w.As(format), bias, window.stride, window.padding,
               window.dilation, transposed, /*output_padding=*/Dims(rank, 0), groups, y.As(format),
               acl::kKeepDtype);
  }

  // With the weights of one tap.
  Array Pointwise(const Array& x, const Array& w, const Dims& dims) const {
    const Dims ones(dims.size() - 2, 1), zeros(ones.size(), 0);
    const Array y = queue.Empty(x.dtype, dims);
    (*this)(x, w, {}, {{}, ones, ones, zeros, ones, false}, y);
    return y;
  }
};

int64_t TapCount(const ops::Window& window) {
  return Product(Each(window, &ops::WindowAxis::kernel));
}

}  // namespace

void Launch(const ops::Conv& op, Queue& queue) {
  const Convolver convolve{queue, op.groups, /*transposed=*/false};
  const bool fits = FitsForward(op.window);
  // CANN adds the bias, then rounds to the operands' dtype. Only relu can follow that without harm.
  const bool rounds_once = fits && !op.residual && ops::IsExact(op.activation);
  const Dtype dtype = rounds_once ? op.dtype : ComputeType(op.dtype);
  for (int64_t example = 0; example < op.batch.count; ++example) {
    const auto at = op.batch.At(example);
    const Array x = InputsOf(op, op.x, at[op.kX]), w = WeightsOf(op, op.w, at[op.kW]);
    const Array out = OutputsOf(op, op.y, at[op.kY]);
    Array bias, y;
    if (op.bias) {
      bias = Convert(queue, Array::Dense(op.bias, op.dtype, {op.filters}, at[op.kBias]), dtype);
    }
    if (op.channels == 0) {
      y = Start(queue, bias, dtype, out);
    } else if (fits) {
      y = Destination(queue, out, dtype, out.dims);
      const Array padded = Convert(queue, Pad(queue, x, op.window), dtype);
      convolve(padded, Convert(queue, w, dtype), bias, Simplify(op.window), y);
    } else {
      const Array padded = Convert(queue, WriteOut(queue, x, op.window), dtype);
      const Array weights = Convert(queue, w, dtype);
      y = Start(queue, bias, dtype, out);
      for (int64_t tap = 0; tap < TapCount(op.window); ++tap) {
        y = Add(queue, y,
                convolve.Pointwise(TapPixels(padded, op.window, tap),
                                   TapWeights(weights, op.window, tap), out.dims));
      }
    }
    if (op.residual) {
      y = Add(queue, y, Convert(queue, ResidualOf(op, out.dims, at[op.kResidual]), dtype));
    }
    StoreActivated(queue, out, y, op.activation);
  }
}

// CANN computes all that the taps reach, with no padding. The result is cut from that, and holds
// only the bias where no tap reaches.
void Launch(const ops::ConvTranspose& op, Queue& queue) {
  const Convolver convolve{queue, op.groups, /*transposed=*/true};
  const bool fits = FitsTransposed(op.window);
  // In 3-D, CANN rounds before it adds the bias too.
  const bool rounds_once = fits && !(op.bias && op.window.rank == 3) && ops::IsExact(op.activation);
  const Dtype dtype = rounds_once ? op.dtype : ComputeType(op.dtype);
  PlainWindow unpadded = Simplify(op.window);
  std::ranges::fill(unpadded.padding, 0);
  for (int64_t example = 0; example < op.batch.count; ++example) {
    const auto at = op.batch.At(example);
    const Array out = InputsOf(op, op.y, at[op.kY]);
    Array bias;
    if (op.bias) {
      bias = Convert(queue, Array::Dense(op.bias, op.dtype, {op.channels}, at[op.kBias]), dtype);
    }
    const Array padded = Canvas(queue, Start(queue, bias, dtype, out), out.dims, op.window);
    if (op.filters > 0) {
      const Array x = Convert(queue, OutputsOf(op, op.x, at[op.kX]), dtype);
      const Array w = Convert(queue, WeightsOf(op, op.w, at[op.kW]), dtype);
      if (fits) {
        Array reached = padded;
        int index = 2;
        for (const auto& axis : AxesOf(op.window)) reached = reached.Slice(index++, 0, Reach(axis));
        convolve(x, w, bias, unpadded, reached);
      } else {
        for (int64_t tap = 0; tap < TapCount(op.window); ++tap) {
          const Array pixels = TapPixels(padded, op.window, tap);
          const Array part = convolve.Pointwise(x, TapWeights(w, op.window, tap), pixels.dims);
          Store(queue, pixels, Add(queue, pixels, part));
        }
      }
    }
    StoreActivated(queue, out, Interior(padded, op.window), op.activation);
  }
}

}  // namespace jax_devops::ascend
