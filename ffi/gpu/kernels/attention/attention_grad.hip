// Attention's gradient. A block sums one tile of dq, dk or dv from recomputed scores, so nothing is
// added atomically and the bits never vary. The three results take the same steps:
//
//   result   first product    second product   weights   weighted rows
//   dq       dout . v         q . k            ds        k
//   dk       v . dout         k . q            ds        q
//   dv       k . q                             p         dout
//
// The block owns rows of each product's left operand and streams the right one. One set of sums
// per block, rather than dk and dv together, leaves registers for twice the rows per wave.

#include "gpu/kernels/attention/example.h"
#include "gpu/kernels/attention/terms.h"

namespace jax_devops::gpu::attention {
namespace {

using Op = ops::AttentionGrad;

// A block's part of the bias or the mask, from its first row on.
struct Plane {
  const void* array;
  int64_t start;
  int per_row, per_column;

  JAX_DEVOPS_DEVICE Line Row(int row, int column, int end) const {
    return {array, start + int64_t{row} * per_row, unsigned(per_column), column, end};
  }
};

// The rows that a block owns. Each meets the streamed rows in [From, To), which grow with the row.
struct Extent {
  KeyLimits<int> limits;
  int first, rows, queries;

  JAX_DEVOPS_DEVICE int From(bool dq, int row) const {
    return dq ? 0 : limits.FirstQuery(first + row, queries);
  }
  JAX_DEVOPS_DEVICE int To(bool dq, int row) const {
    return dq ? limits.KeysEnd(first + row) : queries;
  }
};

// What a block needs only now and then waits in LDS, since its sums take nearly all registers.
struct BlockState {
  Plane bias, mask;
  const float* lse;
  const float* delta;
  float* dbias;  // This and `out` point at the block's first row.
  float* out;
  int64_t out_row;
  Extent extent;
  int dbias_row, features;
  bool float_bias;
};
static_assert(sizeof(BlockState) <= kBlockStateBytes);

template <class T, Blocking B>
struct Backward {
  using Tile = Scores<T, B>;
  using Lds = Shared<T, B>;

  const BackwardParams& p;
  const Result result;
  const bool dq = result == Result::kDq, dv = result == Result::kDv;
  const WaveTile<B> wave_tile{};
  Results<T, B> results{};

  JAX_DEVOPS_DEVICE static float* lse() { return Lds::statistics(); }
  JAX_DEVOPS_DEVICE static float* delta() { return lse() + B.statistics(); }
  JAX_DEVOPS_DEVICE static BlockState& state() {
    return *reinterpret_cast<BlockState*>(delta() + B.statistics());
  }

  JAX_DEVOPS_DEVICE bool WritesDbias() const {
    return result == p.dbias_writer && wave_tile.feature == 0;
  }

  template <class Offsets>
  JAX_DEVOPS_DEVICE void StoreBlockState(const Offsets& at, const Extent& extent) const {
    const Op& op = p.op;
    const int first_row = extent.first;
    const auto plane = [&](const void* array, int64_t start, int per_query, int per_key) {
      const int per_row = dq ? per_query : per_key;
      return Plane{array, start + int64_t{first_row} * per_row, per_row, dq ? per_key : per_query};
    };
    if (ThreadIndex() == 0) {
      BlockState& a = state();
      a.bias = plane(op.bias, at[Op::kBias], op.bias_row, op.bias_column);
      a.mask = plane(op.mask, at[Op::kMask], op.mask_row, op.mask_column);
      a.lse = static_cast<const float*>(op.lse) + at[Op::kLse];
      a.delta = static_cast<const float*>(op.delta) + at[Op::kLse];
      a.dbias =
          static_cast<float*>(op.dbias) + at[Op::kDbias] + first_row * (dq ? op.dbias_row : 1);
      a.out_row = Pick(result, op.dq_row, op.dk_row, op.dv_row);
      a.out = static_cast<float*>(Pick(result, op.dq, op.dk, op.dv)) +
              Pick(result, at[Op::kDq], at[Op::kDk], at[Op::kDv]) + first_row * a.out_row;
      a.dbias_row = op.dbias_row;
      a.features = Pick(result, op.head_dim, op.head_dim, op.value_dim);
      a.extent = extent;
      a.float_bias = op.bias_dtype == Dtype::kF32;
    }
    Barrier();
  }

  JAX_DEVOPS_DEVICE void Sum(const Extent& extent, const Matrix<T> (&left)[2],
                             const Matrix<T> (&right)[2]) {
    const int begin = extent.From(dq, 0), end = extent.To(dq, extent.rows - 1);
    if (begin >= end) return;
    // Tiles within this range need no terms.
    const int plain_from = p.op.bias || p.op.mask ? end : extent.From(dq, extent.rows - 1),
              plain_to = extent.To(dq, 0);

    OwnedRows<T, B, 0> first_left;
    OwnedRows<T, B, 1> second_left;
    const auto load = [&](auto& owned, const Matrix<T>& matrix) {
      owned.Load([&](int row) { return matrix.Row(extent.first + row); },
                 dq ? extent.rows : extent.limits.length - extent.first, matrix.features,
                 p.aligned);
    };
    load(first_left, left[0]);
    if (!dv) load(second_left, left[1]);

    Pipeline<T, B> pipeline{right, end, p.aligned};
    pipeline.Request(0, begin);
#pragma nounroll
    for (int first = begin; first < end; first += B.tile) {
      const auto& first_right = pipeline.Receive(0, first);
      const bool fetches = ThreadIndex() < (!dq ? B.tile : first == 0 ? B.rows() : 0);
      float own_lse = 0, own_delta = 0;
      if (fetches) {
        const int query =
            Min<int>((dq ? state().extent.first : first) + ThreadIndex(), p.op.queries - 1);
        own_lse = Global(state().lse)[query];
        own_delta = Global(state().delta)[query];
      }
      pipeline.Request(1, first);
      Tile product = Score(first_left, first_right, right[0].features);
      if (fetches) {
        // Unseen keys must weigh 0 even in a NaN or empty row, so delta carries the NaN instead.
        const bool finite = Abs(own_lse) < kInfinity;
        lse()[ThreadIndex()] = finite ? own_lse : -__FLT_MAX__;
        delta()[ThreadIndex()] = !finite ? __builtin_nanf("") : dv ? 1 : own_delta;
      }
      const auto& second_right = pipeline.Receive(1, first);
      if (first + B.tile < end) pipeline.Request(0, first + B.tile);

      Tile scores;
      if (dv) {
        scores.ForEach([&](float& score, int r, int c) { score = product(r, c) * p.scale; });
        Unmerged();
      } else {
        scores = Score(second_left, second_right, right[1].features);
        scores.ForEach([&](float& score, int, int) { score *= p.scale; });
      }
      if (first < plain_from || first + B.tile > plain_to) Adjust(scores, first, end);
      Weigh(scores, product);
      if (WritesDbias()) AddToDbias(scores, first, end);
      results.Add(scores, second_right);
    }
  }

  JAX_DEVOPS_DEVICE void Adjust(Tile& scores, int first, int end) const {
    ApplyTerms(scores, [&](int r, int offset) {
      const Extent& extent = state().extent;
      const int row = Min(RowInBlock<T, B>(r, first), extent.rows - 1), column = first + offset;
      const int bound = end + UnhoistableZero(first + row);
      return RowTerms{state().bias.Row(row, column, bound), state().mask.Row(row, column, bound),
                      state().float_bias, extent.From(dq, row) - column,
                      extent.To(dq, row) - column};
    });
  }

  // Turns scores into ds, or into p for dv.
  JAX_DEVOPS_DEVICE void Weigh(Tile& scores, Tile& dp) const {
    const auto weigh = [&](auto query_of, auto factor_of) {
      scores.ForEach([&](float& score, int r, int c) {
        const int query = query_of(r, c);
        const float shifted = score - lse()[query];
        const float weight = FastExp(shifted) * factor_of(r, c, delta()[query]);
        score = shifted == -kInfinity ? 0 : weight;
      });
    };
    const auto dp_less = [&](int r, int c, float delta) { return dp(r, c) - delta; };
    const auto by_column = [](int, int c) { return Tile::Column(c); };
    if (dq) {
      weigh([&](int r, int) { return wave_tile.row + Tile::Row(r); }, dp_less);
      Unmerged();
    } else if (dv) {
      weigh(by_column, [](int, int, float one) { return one; });
    } else {
      weigh(by_column, dp_less);
    }
  }

  // Clears the sums over the queries, or the keys that no row of this block sees.
  JAX_DEVOPS_DEVICE void StartDbias(const Extent& extent) const {
    float* dbias = Global(state().dbias);
    if (dq) {
#pragma nounroll
      for (int row = wave_tile.row; row < Min(wave_tile.row + wave_tile.kRows, extent.rows);
           ++row) {
#pragma nounroll
        for (int key = extent.To(dq, extent.rows - 1) + LaneIndex(); key < p.op.keys;
             key += kWaveSize) {
          dbias[row * p.op.dbias_row + key] = 0;
        }
      }
    } else {
      Unrolled<Tile::kRows>([&](int r) {
        const int row = wave_tile.row + Tile::Row(r);
        if (row < extent.rows && Tile::Leads()) dbias[row] = 0;
      });
    }
  }

  JAX_DEVOPS_DEVICE void AddToDbias(Tile& ds, int first, int end) const {
    const int column = first + Tile::FirstColumn();
    ds.ForEachRow([&](const auto& each, int r) {
      const int row = RowInBlock<T, B>(r, first);
      const bool exists = row < state().extent.rows;
      if (dq) {
        float* to = Global(state().dbias) + int64_t{row} * state().dbias_row + column;
        const int columns = exists ? end - column : 0;
        Unrolled<Tile::kColumns>([&](int c) {
          if (Tile::Step(c) < columns) to[Tile::Step(c)] = each[c];
        });
      } else {
        float total = 0;
        for (const float term : each) total += term;
        total = tile::ReduceRow<T>(total, [](float a, float b) { return a + b; });
        if (exists && Tile::Leads()) Global(state().dbias)[row] += total;
      }
    });
  }

  JAX_DEVOPS_DEVICE void Finish() {
    const int rows = state().extent.rows, features = state().features;
    float* out = Global(state().out);
    const int64_t stride = state().out_row;
    const float factor = dv ? 1 : p.scale;
    results.ForEachRow([&](const auto& sums, int r) {
      const int row = wave_tile.row + Tile::Row(r);
      if (row >= rows) return;
      results.Store(sums, out + row * stride, features, p.aligned,
                    [=](float sum) { return sum * factor; });
    });
  }
};

template <class T, int kWidth>
JAX_DEVOPS_DEVICE void Differentiate(const BackwardParams& p) {
  constexpr Blocking B = BlockingOf(kFamily, sizeof(T), kWidth, Pass::kBackward);
  const Op& op = p.op;
  const BlockPosition position = PositionOf(p.schedule, BlockIndex(p.grid));
  const auto at = op.batch.At(position.example);
  const Example<T> example(op, at);

  // Of each result, the longest causal blocks come first: early keys and late queries.
  const int after_dk = position.rank - p.key_tiles, after_dq = after_dk - p.query_tiles;
  const Result result = after_dk < 0 ? Result::kDk : after_dq < 0 ? Result::kDq : Result::kDv;
  const int first = Pick(result, -1 - after_dq, position.rank, after_dq) * B.rows();
  const int rows = Within(Pick(result, op.queries, op.keys, op.keys) - first, B.rows());
  const Extent extent{example, first, rows, int(op.queries)};
  Backward<T, B> block{p, result};
  block.StoreBlockState(at, extent);
  if (block.WritesDbias()) block.StartDbias(extent);

  const Matrix<T> q{example.q, op.q_row, op.head_dim}, k{example.k, op.k_row, q.features};
  const Matrix<T> v{example.v, op.v_row, op.value_dim};
  const Matrix<T> dout{static_cast<const T*>(op.dout) + at[Op::kOut], op.out_row, v.features};
  const Matrix<T> left[] = {Pick(result, dout, v, k), Pick(result, q, k, k)};
  const Matrix<T> right[] = {Pick(result, v, dout, q), Pick(result, k, q, dout)};
  block.Sum(extent, left, right);
  block.Finish();
}

}  // namespace

#define JAX_DEVOPS_KERNELS(T, width)                                                 \
  JAX_DEVOPS_KERNEL(kThreads) attention_grad_##width##_##T(const BackwardParams p) { \
    Differentiate<T, width>(p);                                                      \
  }
JAX_DEVOPS_FOR_EACH_HEAD(JAX_DEVOPS_KERNELS)

}  // namespace jax_devops::gpu::attention
