// The products that leave a as it is, and compute in float32.
#include "cpu/kernels/gemm/split.h"
#include "cpu/kernels/gemm/tile.h"
#include "cpu/kernels/quantized/stream.h"

namespace jax_devops::cpu::JAX_DEVOPS_ISA::quantized {
namespace {

template <int kWidth>
struct InFloats {
  using Left = float;
  // Unpacking needs the registers of two more rows.
  static constexpr int kBits = kWidth, kRows = kTileRows - 2, kPerWord = 32 / kBits;

  static const float* Strip(const Product& p, int64_t row) {
    return static_cast<const float*>(p.a) + row * p.b.Depth();
  }

  template <int R>
  JAX_DEVOPS_SIMD static void AddRun(const float*& a, int64_t depth, int words, Cursor& at,
                                     Totals totals) {
    // Eight sums in all hide the latency of an FMA.
    constexpr int V = kTileVectors, kSets = Max(8 / (R * V), 1);
    Floats sums[kSets][R][V] = {};
    for (int word = 0; word < words; ++word, a += kPerWord) {
      at.PrefetchLine();
      JAX_DEVOPS_UNROLL for (int i = 0; i < kPerWord; ++i) {
        Floats right[V];
        JAX_DEVOPS_UNROLL for (int v = 0; v < V; ++v) right[v] = Unpack<kBits>(at.Line(word, v), i);
        JAX_DEVOPS_UNROLL for (int r = 0; r < R; ++r) {
          const Floats left = Splat(a[r * depth + i]);
          JAX_DEVOPS_UNROLL for (int v = 0; v < V; ++v) {
            products::AddProduct(left, right[v], sums[i % kSets][r][v]);
          }
        }
      }
    }
    JAX_DEVOPS_UNROLL for (int v = 0; v < V; ++v) {
      const Floats scale = at.Scale(v);
      JAX_DEVOPS_UNROLL for (int r = 0; r < R; ++r) {
        JAX_DEVOPS_UNROLL for (int set = 1; set < kSets; ++set) sums[0][r][v] += sums[set][r][v];
        totals[r][v] = Fma(sums[0][r][v], scale, totals[r][v]);
      }
    }
  }
};

// Fills the panels from word `first` of each column on.
template <int kBits>
void Dequantize(const Weights& b, int64_t first, const products::Panels<float>& to) {
  constexpr int kPerWord = 32 / kBits;
  const int64_t end = first + to.depth / kPerWord;
  for (int64_t j = 0; j < to.columns; j += kLanes<float>) {
    const int64_t panel = j / kPanel<float> * kPanel<float>, width = to.Width(panel);
    const uint32_t* values = b.Values(j);
    const float* scales = b.Scales(j);
    float* row = to.Panel(panel) + (j - panel);
    for (int64_t word = first, group = first / b.words; word < end; ++group) {
      const Floats scale = Load(scales + group * kColumns);
      for (const int64_t last = Min(end, (group + 1) * b.words); word < last; ++word) {
        const Words words = LoadPack<kLanes<float>>(values + word * kColumns);
        JAX_DEVOPS_UNROLL for (int i = 0; i < kPerWord; ++i, row += width) {
          Store(row, Unpack<kBits>(words, i) * scale);
        }
      }
    }
  }
}

}  // namespace

void ProductByRows(const Product& product) { StreamEitherWidth<InFloats>(product); }

void PackedProduct(const Product& product) {
  using namespace products;
  const auto& [a, b, output, m, n] = product;
  const int64_t k = b.Depth(), per_word = 32 / b.bits, panel_words = k / per_word * kColumns;
  const Parts depths = Cut(k, kBlockDepth<float>, per_word);
  const Scratch<float> scratch((depths.size + m) * n);
  for (int64_t block = 0; block < depths.count; ++block) {
    const int64_t first = depths.Begin(block), depth = depths.Size(block);
    const bool is_last = block + 1 == depths.count;
    const Panels<float> right{scratch.data(), depth, n};
    (b.bits == 4 ? Dequantize<4> : Dequantize<8>)(b, first / per_word, right);
    // After the last block, this thread is likely to take the columns to the right.
    const uint32_t* next = is_last ? b.Values(n) : b.values + (first + depth) / per_word * kColumns;
    Multiply<float>({static_cast<const float*>(a) + first, k, nullptr, UnitSteps()}, m, right,
                    {scratch.data() + depths.size * n, n, block > 0}, is_last ? &output : nullptr,
                    {{{next}, panel_words, 1}, n / kColumns, depths.size / per_word * kColumns});
  }
}

}  // namespace jax_devops::cpu::JAX_DEVOPS_ISA::quantized
