// group_norm and its gradient. A thread stays with a channel, or with a pack of neighbouring ones,
// and walks along the positions. Each pass reads the block's part of the image again.
#include "gpu/device/activation.h"
#include "gpu/kernels/norm/moments.h"

namespace jax_devops::gpu {

// One thread's part of an image. An item is kAcross channels at kAlong positions.
template <class T, int kAcross, int kAlong, bool kGradient>
class Groups {
 public:
  JAX_DEVOPS_DEVICE Groups(const NormGroupParams& p, const NormExample<T>& example, int64_t span,
                           int64_t segment, int64_t share, int64_t image)
      : p_(p), example_(example), span_(span), segment_(segment), share_(share), image_(image) {}

  JAX_DEVOPS_DEVICE void Run() {
    if (!Measure()) return;
    if constexpr (kGradient) {
      if (!p_->arrays.out || SumGradient()) Backward();
    } else {
      Forward();
    }
  }

 private:
  using C = Compute<T>;
  using Sums = Pack<Two<C>, kAcross>;
  static constexpr int N = kAcross * kAlong, kItems = kNormGroupItems, kSize = kItems * N;
  using Values = Pack<C, kSize>;

  struct Record {
    Moments<C> moments;
    Two<C> sums;
  };
  static_assert(sizeof(Record) == kNormRecordSize * sizeof(C));

  // This and the next return whether the launch goes on.
  JAX_DEVOPS_DEVICE bool Measure() {
    p_.Forget();
    Moments<C> moments[kAcross];
    if (p_->pass <= NormPass::kMeasure) {
      ForEachChannel([&] {
        ForEachChunk<false>([&] {
          ForEachSlot([&](int slot) {
            moments[slot].template Add<kItems * kAlong>(
                taken_ * kAlong, true, [&](int i) { return C(x_[i / kAlong][slot + i % kAlong]); });
          });
        });
      });
    } else {
      ForEachRecord([&](int slot, const Record& record) { moments[slot].Merge(record.moments); });
    }
    Sums weights, sums;
    ForEachSlot([&](int slot) { weights[slot] = moments[slot].Weight(); });
    weights = SumGroups(weights);
    ForEachSlot([&](int slot) {
      moments[slot].MoveNear(weights[slot]);
      sums[slot] = moments[slot].sums;
    });
    sums = SumGroups(sums);
    ForEachSlot([&](int slot) {
      moments[slot].count = weights[slot].first, moments[slot].sums = sums[slot];
      normalize_[slot] = moments[slot].Finish(true, p_->arrays.epsilon);
    });
    if (p_->pass != NormPass::kMeasure) return true;
    WithOwnRecord([&](int slot, Record& record) { record.moments = moments[slot]; });
    return false;
  }

  JAX_DEVOPS_DEVICE bool SumGradient() {
    p_.Forget();
    Sums sums = {};
    if (p_->pass != NormPass::kWrite) {
      ForEachChannel([&] {
        LoadVectors();
        ForEachChunk<true>([&] {
          const Values normal = Normals(), dz = ThroughActivation(normal);
          ForEachElement([&](int i, int slot) {
            if (i / N < taken_) sums[slot].Add(dz[i] * scale_[slot], normal[i]);
          });
        });
      });
    } else {
      ForEachRecord([&](int slot, const Record& record) { sums[slot] = sums[slot] + record.sums; });
    }
    sums = SumGroups(sums);
    ForEachSlot([&](int slot) {
      means_[slot] = {sums[slot].first / C(p_->set_size), sums[slot].second / C(p_->set_size)};
    });
    if (p_->pass != NormPass::kSum) return true;
    WithOwnRecord([&](int slot, Record& record) { record.sums = sums[slot]; });
    return false;
  }

  JAX_DEVOPS_DEVICE void Forward() {
    ForEachChannel([&] {
      LoadVectors();
      ForEachChunk<false>([&] {
        Store(Apply([&](auto z) { return Activate(p_->activation, z); }, Affine(Normals())));
      });
    });
  }

  JAX_DEVOPS_DEVICE void Backward() {
    ForEachChannel([&] {
      Sums sums = {};
      LoadVectors();
      ForEachChunk<true>([&] {
        const Values normal = Normals(), dz = ThroughActivation(normal);
        Values dx;
        ForEachElement([&](int i, int slot) {
          if (i / N < taken_) sums[slot].Add(dz[i], normal[i]);
          dx[i] = normalize_[slot].Gradient(dz[i] * scale_[slot], normal[i], means_[slot]);
        });
        if (p_->arrays.out) Store(dx);
      });
      p_.Forget();
      if (!p_->arrays.sums[0] && !p_->arrays.sums[1]) return;
      sums = SumOver<kNormGroupThreads>(p_->along, sums);
      if (PlaceOn(p_->along) > 0 || !is_live_) return;
      AddShare(p_->arrays, share_ * p_->channels + channel_, sums,
               image_ < int64_t(p_->runs.value));
    });
  }

  JAX_DEVOPS_DEVICE Values Normals() const {
    Values normal;
    ForEachElement([&](int i, int slot) { normal[i] = normalize_[slot](x_[i / N][i % N]); });
    return normal;
  }

  JAX_DEVOPS_DEVICE Values Affine(Values z) const {
    ForEachElement([&](int i, int slot) { z[i] = Fma(z[i], scale_[slot], bias_[slot]); });
    return z;
  }

  // float64 takes turns: side by side, its values would keep all of a series' terms in registers.
  template <class Function>
  JAX_DEVOPS_DEVICE static Values Apply(Function function, Values z) {
    if constexpr (sizeof(C) == 4) {
      return function(z);
    } else {
#pragma nounroll
      for (int turn = 0; turn < kSize; ++turn) {
        const C result = function(Pack<C, 1>{z[0]})[0];
        ForEachElement([&](int i, int) { z[i] = i + 1 < kSize ? z[i + 1] : result; });
      }
      return z;
    }
  }

  JAX_DEVOPS_DEVICE Values ThroughActivation(Values normal) const {
    Values dz = Apply([&](auto z) { return ActivationSlope(p_->activation, z); }, Affine(normal));
    ForEachElement([&](int i, int) { dz[i] *= C(dy_[i / N][i % N]); });
    return dz;
  }

  // A slot is one of the thread's channels, and its place is that among the block's.
  template <class Body>
  JAX_DEVOPS_DEVICE static void ForEachSlot(Body body) {
#pragma unroll
    for (int slot = 0; slot < kAcross; ++slot) body(slot);
  }
  template <class Body>
  JAX_DEVOPS_DEVICE static void ForEachElement(Body body) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) body(i, i % kAcross);
  }
  JAX_DEVOPS_DEVICE u32 Place(int slot) const { return PlaceOn(p_->across) * kAcross + slot; }
  JAX_DEVOPS_DEVICE int Width() const { return kAcross << p_->across.bits; }
  JAX_DEVOPS_DEVICE int Step() const { return kAlong << p_->along.bits; }

  // Sums over the positions and channels of each group.
  JAX_DEVOPS_DEVICE Sums SumGroups(Sums sums) {
    __shared__ Two<C> table[kNormGroupThreads * kAcross];
    p_.Forget();
    sums = SumOver<kNormGroupThreads>(p_->along, sums);
    if (PlaceOn(p_->along) == 0) ForEachSlot([&](int slot) { table[Place(slot)] = sums[slot]; });
    Barrier();
    const int group = p_->group.value;
#pragma nounroll
    for (int at = ThreadIndex() * group; at + group <= Width(); at += kNormGroupThreads * group) {
      Two<C> total = {};
#pragma nounroll
      for (int i = 0; i < group; ++i) total = total + table[at + i];
      table[at] = total;
    }
    Barrier();
    ForEachSlot([&](int slot) { sums[slot] = table[p_->group.Quotient(Place(slot)) * group]; });
    Barrier();
    return sums;
  }

  // Calls body(slot, the group's record in the first segment) for slots that start a group.
  template <class Body>
  JAX_DEVOPS_DEVICE void ForEachGroup(Body body) const {
    ForEachSlot([&](int slot) {
      u32 within = Place(slot);
      const bool starts = p_->group.Peel(within) == 0;
      const int64_t group = span_ * p_->span_groups + within;
      if (!starts || within >= p_->span_groups || group >= p_->groups) return;
      body(slot, static_cast<Record*>(p_->records) + (share_ - segment_) * p_->groups + group);
    });
  }

  template <class Body>
  JAX_DEVOPS_DEVICE void ForEachRecord(Body body) const {
    ForEachGroup([&](int slot, const Record* records) {
#pragma nounroll
      for (int i = PlaceOn(p_->along); i < int(p_->segments.value); i += 1 << p_->along.bits) {
        body(slot, records[i * p_->groups]);
      }
    });
  }

  template <class Body>
  JAX_DEVOPS_DEVICE void WithOwnRecord(Body body) const {
    if (PlaceOn(p_->along) > 0) return;
    ForEachGroup([&](int slot, Record* records) { body(slot, records[segment_ * p_->groups]); });
  }

  template <class Body>
  JAX_DEVOPS_DEVICE void ForEachChannel(Body body) {
    p_.Forget();
    const int64_t end = Min(p_->channels, (span_ + 1) * p_->span);
#pragma nounroll
    for (int64_t first = span_ * p_->span; first < end; first += Width()) {
      p_.Forget();
      channel_ = first + Place(0);
      is_live_ = channel_ < end;
      body();
    }
  }

  JAX_DEVOPS_DEVICE void LoadVectors() {
    ForEachSlot([&](int slot) { scale_[slot] = 1, bias_[slot] = 0; });
    if (is_live_ && p_->arrays.scale) scale_ = LoadPack<kAcross>(example_.scale + channel_);
    if (is_live_ && p_->arrays.bias) bias_ = LoadPack<kAcross>(example_.bias + channel_);
  }

  JAX_DEVOPS_DEVICE bool IsChannelsLast() const { return N > 1 ? kAcross > 1 : p_->channels_last; }
  JAX_DEVOPS_DEVICE int64_t Stride() const {
    return Step() * (IsChannelsLast() ? p_->channels : 1);
  }

  template <bool kWithDy, class Body>
  JAX_DEVOPS_DEVICE void ForEachChunk(Body body) {
    const int64_t first = segment_ * p_->segment_length + PlaceOn(p_->along) * kAlong;
    const int64_t end = is_live_ ? Min(p_->positions, (segment_ + 1) * p_->segment_length) : 0;
    at_ = IsChannelsLast() ? (image_ * p_->positions + first) * p_->channels + channel_
                           : (image_ * p_->channels + channel_) * p_->positions + first;
#pragma nounroll
    for (int64_t left = end - first; left > 0; left -= kItems * Step(), at_ += kItems * Stride()) {
      taken_ = u32(Min<int64_t>(left, kItems * Step()) + Step() - 1) / kAlong >> p_->along.bits;
      int64_t at = at_;
#pragma unroll
      for (int k = 0; k < kItems; ++k, at += Stride()) {
        x_[k] = dy_[k] = {};
        if (k >= taken_) continue;
        x_[k] = LoadPack<N>(example_.x + at);
        if (kWithDy) dy_[k] = LoadPack<N>(example_.dy + at);
      }
      body();
    }
  }

  JAX_DEVOPS_DEVICE void Store(Values values) const {
    T* to = example_.out + at_;
#pragma unroll
    for (int k = 0; k < kItems; ++k, to += Stride()) {
      Pack<T, N> pack;
#pragma unroll
      for (int i = 0; i < N; ++i) pack[i] = T(values[k * N + i]);
      if (k < taken_) StorePack(to, pack);
    }
  }

  Forgetful<NormGroupParams> p_;
  const NormExample<T>& example_;
  int64_t span_, segment_, share_, image_;
  Normalizer<C> normalize_[kAcross];
  Sums means_ = {};
  // The channels at hand.
  int64_t channel_;
  bool is_live_;
  Pack<C, kAcross> scale_, bias_;
  // The chunk at hand: where it starts, and how many of its items lie within the segment.
  int64_t at_;
  int taken_;
  Pack<T, N> x_[kItems], dy_[kItems];
};

template <class T, int kAcross, int kAlong, bool kGradient>
JAX_DEVOPS_DEVICE void Images(const NormGroupParams& p) {
  int64_t index = BlockIndex(p.grid);
  const int64_t span = p.spans.Peel(index), share = index, segment = p.segments.Peel(index);
  int64_t image = p.runs.Peel(index);
  auto offsets = p.arrays.batch.At(index);
  for (int64_t& offset : offsets.of) offset = PerLane(offset);
  const NormExample<T> example(p.arrays, offsets);
#pragma nounroll
  do {
    using Groups = Groups<T, kAcross, kAlong, kGradient>;
    Groups(p, example, span, PerLane(segment), PerLane(share), PerLane(image)).Run();
  } while (kGradient && (image += p.runs.value) < p.images);
}

#define JAX_DEVOPS_GROUPS(name, T, kAcross, kAlong)                                      \
  JAX_DEVOPS_KERNEL(kNormGroupThreads) norm_##name##_##T(const NormGroupParams p) {      \
    Images<T, kAcross, kAlong, false>(p);                                                \
  }                                                                                      \
  JAX_DEVOPS_KERNEL(kNormGroupThreads) norm_grad_##name##_##T(const NormGroupParams p) { \
    Images<T, kAcross, kAlong, true>(p);                                                 \
  }
#define JAX_DEVOPS_PACKED(T)                      \
  JAX_DEVOPS_GROUPS(planes, T, 1, kNormGroupPack) \
  JAX_DEVOPS_GROUPS(pixels, T, kNormGroupPack, 1)
#define JAX_DEVOPS_KERNELS(T) JAX_DEVOPS_GROUPS(groups, T, 1, 1)
JAX_DEVOPS_FOR_EACH_FLOAT(JAX_DEVOPS_KERNELS)
JAX_DEVOPS_PACKED(f16)
JAX_DEVOPS_PACKED(bf16)
JAX_DEVOPS_PACKED(f32)

}  // namespace jax_devops::gpu
