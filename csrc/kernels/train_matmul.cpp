// The float32 GEMM of training, where both operands change and either may be transposed.
//
// A task packs one block of the right operand at a time, which stays in L2 while the task's rows
// multiply it. A tile of the left operand stays in L1, and is packed only if it is transposed. An
// output's sum is split by the shape alone, so it does not depend on the tasks.
#include <memory>
#include <numeric>

#include "kernels/train_common.h"
#include "kernels/train_dense.h"

namespace unpad::train {
using namespace simd;
using namespace simd::training;

namespace {

constexpr int kTileRows = 6, kTileVectors = kRegisters / 8, kTileColumns = kTileVectors * kLanes;
constexpr int64_t kMaxDepth = 288, kMaxColumns = round_up(288, kTileColumns);
constexpr int64_t kPackedRows = 48;  // of a transposed left operand: whole cache lines and tiles
constexpr int64_t kLine = 16;        // floats
constexpr int64_t kThreadFloats = (kMaxColumns + kPackedRows) * kMaxDepth;
constexpr double kMinThreadProducts = 1 << 17;

// Prefetches a block of a matrix into L2, a few cache lines at a time.
class BlockPrefetcher {
 public:
  BlockPrefetcher(Matrix block, int64_t rows, int64_t columns)
      : block_(block), rows_(rows), columns_(columns) {}

  int64_t lines() const { return rows_ * ceil_div(columns_, kLine); }

  UNPAD_INLINE void advance(int64_t lines) {
    for (; lines > 0 && rows_ > 0; --lines) {
      prefetch(block_.data + column_);
      if ((column_ += kLine) >= columns_) column_ = 0, block_.data += block_.stride, --rows_;
    }
  }

 private:
  Matrix block_;
  int64_t rows_, columns_, column_ = 0;
};

struct Tile {
  Matrix to, addend, lhs;  // a packed lhs is [depth][kTileRows]
  const float* rhs;        // [depth][kTileColumns]
  int64_t columns, depth;
  float scale;
};

template <int kRows, int kVectors, bool kPacked>
UNPAD_INLINE void microkernel(const Tile& tile) {
  UNPAD_UNROLL
  for (int row = 0; row < kRows; ++row) {
    for (int at = 0; at < kVectors * kLanes; at += kLine) __builtin_prefetch(tile.to[row] + at, 1);
  }
  F32 acc[kRows][kVectors] = {};
  const float *lhs = tile.lhs.data, *rhs = tile.rhs;
  const int64_t row_stride = kPacked ? 1 : tile.lhs.stride;
  constexpr int kStep = kPacked ? kTileRows : 1;
  const auto add = [&](int k) __attribute__((always_inline)) {
    F32 columns[kVectors];
    UNPAD_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = load(rhs + k * kTileColumns + v * kLanes);
    UNPAD_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const F32 factor = splat(lhs[row * row_stride + k * kStep]);
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) fma_in_place(acc[row][v], factor, columns[v]);
    }
  };
  int64_t depth = tile.depth;
  UNPAD_NO_UNROLL
  for (; depth >= 4; depth -= 4, lhs += 4 * kStep, rhs += 4 * kTileColumns)
    add(0), add(1), add(2), add(3);
  UNPAD_NO_UNROLL
  for (; depth > 0; --depth, lhs += kStep, rhs += kTileColumns) add(0);

  const auto finish = [&](const auto& body) __attribute__((always_inline)) {
    UNPAD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      body(i / kVectors, i % kVectors * kLanes, acc[i / kVectors][i % kVectors]);
  };
  const F32 scale = splat(tile.scale);
  const Matrix to = tile.to, addend = tile.addend;
  if (addend)
    finish([&](int row, int at, F32 x) {
      store(to[row] + at, fma(x, scale, load(addend[row] + at)));
    });
  else
    finish([&](int row, int at, F32 x) { store(to[row] + at, x * scale); });
}

// A tile with fewer than kTileColumns. Part of a vector goes through a whole tile on the stack.
template <int kRows, bool kPacked>
__attribute__((noinline)) void multiply_edge(Tile tile) {
  F32 whole[kRows * kTileVectors];
  const Matrix to = tile.to;
  const bool partial = tile.columns % kLanes;
  if (partial) {
    tile.to = {(float*)whole, kTileColumns};
    if (tile.addend) pack(tile.to, tile.addend, kRows, tile.columns), tile.addend = tile.to;
  }
  with_constant<kTileVectors>(ceil_div(tile.columns, kLanes), [&](auto vectors) {
    microkernel<kRows, decltype(vectors)::value, kPacked>(tile);
  });
  if (partial) unpack(to, tile.to, kRows, tile.columns);
}

// One tile of rows times a packed block.
template <int kRows, bool kPacked>
__attribute__((noinline)) void multiply_rows(Tile tile, BlockPrefetcher& next, int64_t lines) {
  for (; tile.columns >= kTileColumns; tile.columns -= kTileColumns) {
    next.advance(lines);
    microkernel<kRows, kTileVectors, kPacked>(tile);
    tile.to.data += kTileColumns, tile.addend = tile.addend.at(0, kTileColumns);
    tile.rhs += tile.depth * kTileColumns;
  }
  if (tile.columns) next.advance(lines), multiply_edge<kRows, kPacked>(tile);
}

// Into [panel][depth][kTileColumns], with the last panel zero-padded to whole vectors.
void pack_rhs(float* to, Operand rhs, int64_t first, int64_t depth, int64_t column,
              int64_t columns) {
  if (rhs.transposed) {
    for (int64_t at = 0; at < columns; at += kLanes) {
      const Matrix from = rhs.stored.at(column + at, first);
      const Matrix panel{to + at / kTileColumns * depth * kTileColumns, kTileColumns};
      BlockPrefetcher next(from.at(kLanes, 0), at + kLanes < columns ? kLanes : 0, depth);
      next.advance(next.lines());
      transpose(panel.at(0, at % kTileColumns), from, std::min<int64_t>(kLanes, columns - at),
                depth);
    }
    return;
  }
  for (int64_t k = 0; k < depth; ++k) {
    const Matrix from = rhs.stored.at(first + k, column);
    for (int64_t at = 0; at < columns; at += kTileColumns) {
      UNPAD_UNROLL
      for (int v = 0; v < kTileColumns; v += kLanes) {
        if (v % kLine == 0) prefetch(from[8] + at + v);
        store(to + at * depth + k * kTileColumns + v,
              load_partial(from.data + at + v, columns - at - v));
      }
    }
  }
}

// From [depth][rows] into [tile][depth][kTileRows].
void pack_lhs(float* to, Matrix from, int64_t rows, int64_t depth) {
  for (int64_t k = 0; k < depth; ++k) {
    int64_t row = 0;
    for (; row + kTileRows <= rows; row += kTileRows)
      std::memcpy(to + row * depth + k * kTileRows, from[k] + row, kTileRows * sizeof(float));
    for (int i = 0; i < kTileRows && row + i < rows; ++i)
      to[row * depth + k * kTileRows + i] = from[k][row + i];
  }
}

struct Span {
  int64_t begin, end;

  // Part `index` of `parts` nearly equal ones, which start at multiples of `unit`.
  static Span part(int64_t size, int64_t unit, int64_t parts, int64_t index) {
    const int64_t units = ceil_div(size, unit);
    return {units * index / parts * unit, std::min(size, units * (index + 1) / parts * unit)};
  }
  int64_t size() const { return end - begin; }
};

template <bool kPacked>
void multiply_task(const Product& op, Span rows, Span columns, float* scratch) {
  constexpr int64_t kBlockRows = kPacked ? kPackedRows : kTileRows;
  float *const rhs = scratch, *const lhs = scratch + kMaxColumns * kMaxDepth;
  // With a single panel, as in LoRA, whole rows are read once, and the hardware prefetches them.
  const bool narrow = !kPacked && op.columns <= kLine;
  const int64_t max_depth = kMaxDepth * (narrow ? kMaxColumns / kTileColumns : 1);
  const int64_t parts = std::max<int64_t>(1, ceil_div(op.depth, max_depth));
  const int64_t calls = ceil_div(columns.size(), kTileColumns) * (kBlockRows / kTileRows);
  for (int64_t part = 0; part < parts; ++part) {
    const Span depth = Span::part(op.depth, kLine, parts, part);
    pack_rhs(rhs, op.rhs, depth.begin, depth.size(), columns.begin, columns.size());
    for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
      const int64_t end = std::min(first + kBlockRows, rows.end);
      const int64_t ahead = narrow ? 0 : std::min(kBlockRows, rows.end - end);
      const Matrix stored = op.lhs.stored;
      if (kPacked) pack_lhs(lhs, stored.at(depth.begin, first), end - first, depth.size());
      BlockPrefetcher next =
          kPacked ? BlockPrefetcher(stored.at(depth.begin, end), ahead ? depth.size() : 0, ahead)
                  : BlockPrefetcher(stored.at(end, depth.begin), ahead, depth.size());
      const int64_t lines = ceil_div(next.lines(), calls);
      for (int64_t row = first; row < end; row += kTileRows) {
        const Tile tile{
            op.to.at(row, columns.begin),
            (part ? op.to : op.addend).at(row, columns.begin),
            kPacked ? Matrix{lhs + (row - first) * depth.size()} : stored.at(row, depth.begin),
            rhs,
            columns.size(),
            depth.size(),
            op.scale};
        with_constant<kTileRows>(std::min<int64_t>(kTileRows, end - row), [&](auto count) {
          multiply_rows<decltype(count)::value, kPacked>(tile, next, lines);
        });
      }
    }
  }
}

// Kept between calls, and in huge pages, so that a block does not collide with itself in L2.
const Scratch& scratch_for(int threads) {
  thread_local std::unique_ptr<Scratch> scratch;
  thread_local int parts = 0;
  if (parts < threads) {
    const int enough = threads + ceil_div(2 << 20, kThreadFloats * sizeof(float));
    scratch = std::make_unique<Scratch>(enough, kThreadFloats), parts = threads;
  }
  return *scratch;
}

// The result in tasks: `down` parts of its rows, times `across` parts of its columns.
struct Grid {
  int64_t down, across;
};

// The grid whose slowest thread ends first. Tasks that split the rows all pack the same block, and
// tasks that split the columns all read the same rows, which favours square tasks.
Grid grid_for(const Product& op, int64_t row_unit, int64_t threads) {
  const auto cost = [&](Grid grid) {
    const double rows =
        std::min(op.rows, ceil_div(ceil_div(op.rows, row_unit), grid.down) * row_unit);
    const double columns = ceil_div(ceil_div(op.columns, kLine), grid.across) * kLine;
    return grid.down * grid.across * (rows * columns + kLanes * (2 * columns + rows));
  };
  const int64_t fewest = ceil_div(op.columns, kMaxColumns);
  Grid best{1, round_up(fewest, threads)};
  for (int64_t down = 2; down <= threads; ++down) {
    // Each thread gets as many tasks.
    const Grid grid{down, round_up(fewest, threads / std::gcd(threads, down))};
    if (cost(grid) < cost(best)) best = grid;
  }
  return best;
}

}  // namespace

template <>
void multiply<kIsa>(const Product& op, const OmpPool& pool) {
  if (!op.rows || !op.columns) return;
  const double products = double(op.rows) * op.columns * op.depth;
  const int64_t threads = std::clamp<double>(products / kMinThreadProducts, 1, pool.threads());
  const int64_t row_unit = op.lhs.transposed ? kPackedRows : kTileRows;
  const Grid grid = grid_for(op, row_unit, threads);
  const auto run_task = op.lhs.transposed ? multiply_task<true> : multiply_task<false>;
  const Scratch& scratch = scratch_for(pool.threads());
  pool.run(grid.down * grid.across, [&](int64_t task, int thread) {
    const Span rows = Span::part(op.rows, row_unit, grid.down, task % grid.down);
    const Span columns = Span::part(op.columns, kLine, grid.across, task / grid.down);
    if (rows.size() > 0 && columns.size() > 0) run_task(op, rows, columns, scratch[thread]);
  });
}

}  // namespace unpad::train
