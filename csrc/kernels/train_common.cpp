#include "kernels/train_common.h"

namespace unpad::UNPAD_SIMD::training {
namespace {

constexpr int64_t kMinGroupTokens = 512;
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;

template <int Distance = kLanes / 2>
UNPAD_INLINE void transpose_square(F32* rows) {
  if constexpr (Distance > 0) {
    UNPAD_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if (row & Distance) continue;
      swap_lanes<Distance>(rows[row], rows[row + Distance],
                           std::make_integer_sequence<int, kLanes>{});
    }
    transpose_square<Distance / 2>(rows);
  }
}

void transpose_block(Matrix to, Matrix from) {
  F32 rows[kLanes];
  UNPAD_UNROLL
  for (int row = 0; row < kLanes; ++row) rows[row] = load(from[row]);
  transpose_square(rows);
  UNPAD_UNROLL
  for (int row = 0; row < kLanes; ++row) store(to[row], rows[row]);
}

template <int Rows, int Vectors>
UNPAD_INLINE void microkernel(Matrix to, LhsView lhs, Matrix rhs, int64_t depth, Matrix addend,
                              float beta) {
  F32 acc[Rows][Vectors] = {};
  for (; depth > 0; --depth, lhs.data += lhs.depth_stride, rhs.data += rhs.stride) {
    F32 columns[Vectors];
    UNPAD_UNROLL
    for (int v = 0; v < Vectors; ++v) columns[v] = load(rhs.data + v * kLanes);
    UNPAD_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const F32 factor = splat(lhs.data[row * lhs.row_stride]);
      UNPAD_UNROLL
      for (int v = 0; v < Vectors; ++v) acc[row][v] = fma(factor, columns[v], acc[row][v]);
    }
  }
  UNPAD_UNROLL
  for (int row = 0; row < Rows; ++row) {
    UNPAD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if (addend) acc[row][v] = fma(splat(beta), load(addend[row] + v * kLanes), acc[row][v]);
      store(to[row] + v * kLanes, acc[row][v]);
    }
  }
}

}  // namespace

std::vector<SequenceGroup> group_sequences(const Forest& forest) {
  const std::vector<Segment>& segments = forest.segments;
  std::vector<SequenceGroup> groups;
  for (int64_t end = 1, first = 0, last = segments.size(); end <= last; ++end) {
    const int64_t tokens = segments[end - 1].end - segments[first].start;
    if (end < last && (tokens < kMinGroupTokens || segments[end].parent >= 0)) continue;
    groups.push_back({first, end, tokens});
    first = end;
  }
  std::sort(groups.begin(), groups.end(), [](const SequenceGroup& a, const SequenceGroup& b) {
    return a.tokens != b.tokens ? a.tokens > b.tokens : a.first < b.first;
  });
  return groups;
}

int64_t longest_path(const Forest& forest, int64_t chunk) {
  std::vector<int64_t> chunks;
  for (const Segment& segment : forest.segments)
    chunks.push_back(ceil_div(segment.length(), chunk) +
                     (segment.parent >= 0 ? chunks[segment.parent] : 0));
  return *std::max_element(chunks.begin(), chunks.end());
}

int64_t deepest_path(const Forest& forest) {
  int64_t depth = 0;
  for (const Segment& segment : forest.segments) depth = std::max(depth, segment.depth);
  return depth + 1;
}

void pass_to_parent(const Segment& child, float* to, const float* from, int64_t count) {
  const bool first = child.index == child.parent + 1;
  for (int64_t at = 0; at < count; at += kLanes)
    store(to + at, first ? load(from + at) : load(to + at) + load(from + at));
}

void sum_partials(float* to, Matrix parts, int64_t count, int64_t width) {
  for (int64_t at = 0; at < width; at += kLanes) {
    F32 sum{};
    for (int64_t part = 0; part < count; ++part) sum += load_partial(parts[part] + at, width - at);
    store_partial(to + at, sum, width - at);
  }
}

void pack(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t at = 0; at < columns; at += kLanes)
      store(to[row] + at, load_partial(from[row] + at, columns - at));
}

void unpack(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t at = 0; at < columns; at += kLanes)
      store_partial(to[row] + at, load(from[row] + at), columns - at);
}

void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns, bool pad) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    const int64_t height = std::min<int64_t>(kLanes, rows - row);
    for (int64_t column = 0; column < columns; column += kLanes) {
      const int64_t width = std::min<int64_t>(kLanes, columns - column);
      if (height == kLanes && width == kLanes) {
        transpose_block(to.at(column, row), from.at(row, column));
        continue;
      }
      F32 square[kLanes] = {};
      const Matrix edge{(float*)square, kLanes};
      pack(edge, from.at(row, column), height, width);
      transpose_block(edge, edge);
      unpack(to.at(column, row), edge, width, pad ? kLanes : height);
    }
  }
}

void matmul(Matrix to, LhsView lhs, Matrix rhs, MatmulShape shape, Matrix addend, float beta) {
  for (int64_t column = 0; column < shape.columns; column += kTileVectors * kLanes) {
    for (int64_t row = 0, end; row < shape.rows; row = end) {
      // Two tiles of 4 rows use the FMA units better than one of 6 and one of 2.
      const int64_t rest = shape.rows - row;
      end = row + (rest <= kTileRows ? rest : rest < 2 * kTileRows ? (rest + 1) / 2 : kTileRows);
      const int64_t first = shape.triangle == Triangle::kUpperLhs ? row : 0;
      const int64_t depth = (shape.triangle == Triangle::kLowerLhs ? end : shape.depth) - first;
      const int64_t columns = shape.triangle == Triangle::kLowerResult ? end : shape.columns;
      if (column >= columns) continue;
      LhsView lhs_tile = lhs;
      lhs_tile.data += row * lhs.row_stride + first * lhs.depth_stride;
      const int vectors = std::min<int64_t>(kTileVectors, ceil_div(columns - column, kLanes));
      with_constant<kTileRows>(end - row, [&](auto rows) {
        with_constant<kTileVectors>(vectors, [&](auto width) {
          microkernel<decltype(rows)::value, decltype(width)::value>(to.at(row, column), lhs_tile,
                                                                     rhs.at(first, column), depth,
                                                                     addend.at(row, column), beta);
        });
      });
    }
  }
}

}  // namespace unpad::UNPAD_SIMD::training
