// Exchanges between the lanes of a wave. Every lane of the wave must take part.
#pragma once

#include "gpu/device/vendor.h"

namespace jax_devops::gpu {

template <class T, class Move>
JAX_DEVOPS_DEVICE T MoveWords(T value, Move move) {
  struct Words {
    int of[sizeof(T) / 4];
  };
  auto words = __builtin_bit_cast(Words, value);
#pragma unroll
  for (int& word : words.of) word = move(word);
  return __builtin_bit_cast(T, words);
}

// The value that `lane` holds.
template <class T>
JAX_DEVOPS_DEVICE T Shuffle(T value, int lane) {
  return MoveWords(value, [=](int word) { return ShuffleWord(word, lane); });
}

// The value that lane `LaneIndex() ^ mask` holds.
template <class T>
JAX_DEVOPS_DEVICE T ShuffleXor(T value, int mask) {
  return MoveWords(value, [=](int word) { return ShuffleXorWord(word, mask); });
}

// Combines the values of each aligned group of `lanes` lanes, a power of two. All get the result.
template <class T, class Combine>
JAX_DEVOPS_DEVICE T WaveReduce(T value, Combine combine, int lanes = kWaveSize) {
#pragma unroll
  for (int mask = 1; mask < kWaveSize; mask *= 2) {
    if (mask < lanes) value = combine(value, ShuffleXor(value, mask));
  }
  return value;
}

}  // namespace jax_devops::gpu
