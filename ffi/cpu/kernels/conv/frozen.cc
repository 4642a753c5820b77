// Packs the weights of convolutions ahead of time. They lie phase after phase: for Winograd as the
// matrix [points x frames x channels, filters], and else as [channels x taps, filters] of each
// group.
#include "cpu/kernels/conv/phases.h"
#include "cpu/kernels/conv/winograd.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::products {
namespace {

// Gives a phase the weights that start at `data`. Returns how many floats they take.
int64_t Place(Convolution& conv, bool winograd, float* data) {
  if (winograd && CanUseWinograd(conv)) {
    const int64_t depth = conv.window.d.kernel * conv.channels;
    conv.transformed = {data, winograd::PointsOf(conv) * depth, conv.filters};
    return conv.transformed.size();
  }
  conv.panels = {data, conv.channels * conv.taps(), conv.filters};
  return conv.groups * conv.panels.size();
}

Label LabelOf(const Phases& phases, bool winograd) {
  const Convolution& first = *phases.all;
  Label label{first.groups, first.channels, first.filters, 0, phases.count, 0, 0};
  for (Convolution conv : phases) {
    label.taps += conv.taps();
    label.transformed_phases += winograd && CanUseWinograd(conv);
    label.floats += Place(conv, winograd, nullptr);
  }
  return label;
}

void PackPanels(const Convolution& conv, const Pool& pool) {
  const int64_t panels = CeilDiv(conv.filters, kPanel<float>), taps = conv.taps();
  const double nanoseconds =
      StreamNanoseconds(4 * conv.panels.depth * kPanel<float> * sizeof(float));
  ParallelRanges(pool, conv.groups * panels, nanoseconds, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / panels, f = task % panels * kPanel<float>;
      const int64_t count = Min(conv.filters - f, kPanel<float>);
      const int64_t width = RoundUp(count, kLanes<float>);
      float* const panel = conv.PanelsOf(group).data + f * conv.panels.depth;
      ForEachTap(conv.window, [&](int64_t index, Tap tap) {
        GatherPadded(conv.w.At(group, f, 0, tap), conv.channels, count, panel + index * width,
                     taps * width);
      });
    }
  });
}

}  // namespace

int64_t PackedBytes(const Phases& phases, bool winograd) {
  return LabelOf(phases, winograd).bytes();
}

void PackPhases(const Phases& phases, bool winograd, const ops::Packed& to, const Pool& pool) {
  const Label label = LabelOf(phases, winograd);
  if (to.bytes != label.bytes()) Refuse("packed must have the size that the plan reserves");
  __builtin_memcpy(to.data, &label, sizeof(label));
  float* data = WeightsIn(to);
  for (Convolution conv : phases) {
    data += Place(conv, winograd, data);
    conv.transformed ? winograd::PackTransformed(conv, pool) : PackPanels(conv, pool);
  }
}

FrozenPhases::FrozenPhases(const Phases& plain)
    : memory(plain.count), phases{memory.data(), plain.count, plain.across} {
  const ops::Packed& packed = plain.all->packed;
  winograd = !LabelOf(plain, false).IsOn(packed);
  if (winograd) LabelOf(plain, true).Require(packed);
  float* data = WeightsIn(packed);
  for (int64_t p = 0; p < plain.count; ++p) data += Place(memory[p] = plain.all[p], winograd, data);
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::products
