// MFMA and WMMA: D = A B + C on square tiles, laid out as AMD's matrix instruction calculator says.
//
// Lane l holds row l % size of A and that column of B, and each group of `size` lanes holds its own
// part of k. A and B divide k alike, so which part that is changes only the order of the sum, which
// the manuals leave open.
#include <cmath>
#include <cstring>

#include "isa/arithmetic.h"
#include "machine/fault.h"

namespace amd {
namespace {

struct Product {
  Operand d, a, b, c;
  int generation;
  bool flushes;  // On 16-bit operands, CDNA 2 has no subnormals in A, B, C or D.
};

// The row of D that a group of lanes holds in one of its registers.
int RowOf(int generation, int size, int group, int reg) {
  if (generation == 11) return 2 * reg + group;
  if (generation == 12) return 8 * group + reg;
  return size == 16 ? 4 * group + reg : 8 * (reg / 4) + 4 * group + reg % 4;
}

template <class T, int kSize, int kDepth>
void Unpack(const Wave& wave, const Product& product, const Operand& in, f32 (&to)[kDepth][kSize]) {
  constexpr int kPerWord = 4 / sizeof(T);
  const int per_lane = in.count * kPerWord;
  for (int k = 0; k < kDepth; ++k) {
    const int element = k % per_lane, shift = 16 * (element % kPerWord);
    const u32* words = &wave.v[in.reg + element / kPerWord][k / per_lane * kSize];
    for (int i = 0; i < kSize; ++i) to[k][i] = FromBits<T>(words[i] >> shift);
    if (product.flushes) {
      constexpr f32 kSmallest = std::is_same_v<T, f16> ? 0x1p-14f : 0x1p-126f;
      for (f32& value : to[k]) value = Flush(value, kSmallest);
    }
  }
  if (product.generation != 11) return;
  for (int reg = in.reg; reg < in.reg + in.count; ++reg) {
    if (std::memcmp(&wave.v[reg][0], &wave.v[reg][16], 16 * sizeof(u32))) {
      Fail("RDNA 3 needs the same A and B in both halves of the wave");
    }
  }
}

template <class T, int kSize, int kDepth>
void Multiply(Wave& wave, const Product& product) {
  if (product.generation > 9 && wave.exec() != wave.all()) Fail("WMMA needs all lanes active");
  f32 a[kDepth][kSize], b[kDepth][kSize], d[kSize][kSize];
  Unpack<T>(wave, product, product.a, a);
  Unpack<T>(wave, product, product.b, b);
  const auto for_each_row = [&](auto body) {
    for (int reg = 0; reg < product.d.count; ++reg) {
      for (int first = 0; first < wave.lanes; first += kSize) {
        body(d[RowOf(product.generation, kSize, first / kSize, reg)], reg, first);
      }
    }
  };
  if (product.c.is_vector()) {
    for_each_row([&](auto& row, int reg, int first) {
      std::memcpy(row, &wave.v[product.c.reg + reg][first], sizeof(row));
    });
  } else {
    for (auto& row : d) std::fill_n(row, kSize, FromBits<f32>(product.c.Uniform(wave)));
  }
  const auto flush_sums = [&] {
    for (auto& row : d) {
      for (f32& value : row) value = Flush(value);
    }
  };
  if (product.flushes) flush_sums();
  for (int k = 0; k < kDepth; ++k) {
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) d[i][j] = std::fma(a[k][i], b[k][j], d[i][j]);
    }
  }
  if (product.flushes) flush_sums();
  for_each_row([&](auto& row, int reg, int first) {
    std::memcpy(&wave.v[product.d.reg + reg][first], row, sizeof(row));
  });
  if (wave.counters) wave.counters->flops += 2 * kSize * kSize * kDepth;
}

template <class T, int kSize, int kDepth>
void Matrix(std::string_view names) {
  Define(names, [](Statement& statement) -> Action {
    statement.RequireOperands(4);
    const std::vector<Operand>& o = statement.operands;
    const Product product = {o[0],
                             o[1],
                             o[2],
                             o[3].As(Type::kF32),
                             statement.generation(),
                             sizeof(T) == 2 && statement.context.architecture.name == "gfx90a"};
    return [product](Wave& wave) { Multiply<T, kSize, kDepth>(wave, product); };
  });
}

}  // namespace

void DefineMatrices() {
  Matrix<f32, 16, 4>("v_mfma_f32_16x16x4f32 v_mfma_f32_16x16x4_f32");
  Matrix<f32, 32, 2>("v_mfma_f32_32x32x2f32 v_mfma_f32_32x32x2_f32");
  Matrix<f16, 16, 16>("v_mfma_f32_16x16x16f16 v_mfma_f32_16x16x16_f16 v_wmma_f32_16x16x16_f16");
  Matrix<f16, 16, 32>("v_mfma_f32_16x16x32_f16");
  Matrix<f16, 32, 8>("v_mfma_f32_32x32x8f16 v_mfma_f32_32x32x8_f16");
  Matrix<f16, 32, 16>("v_mfma_f32_32x32x16_f16");
  Matrix<bf16, 16, 16>(
      "v_mfma_f32_16x16x16bf16_1k v_mfma_f32_16x16x16_bf16 v_wmma_f32_16x16x16_bf16");
  Matrix<bf16, 16, 32>("v_mfma_f32_16x16x32_bf16");
  Matrix<bf16, 32, 8>("v_mfma_f32_32x32x8bf16_1k v_mfma_f32_32x32x8_bf16");
  Matrix<bf16, 32, 16>("v_mfma_f32_32x32x16_bf16");
}

}  // namespace amd
