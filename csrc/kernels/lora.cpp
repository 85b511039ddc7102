#include "kernels/lora.h"

#include "simd/simd.h"

namespace unpad {
using namespace simd;

namespace {

constexpr int kVectors = kStrip / kLanes;
constexpr int kAheadBytes = 2048;

UNPAD_INLINE F32 load_weights(const float* from) { return load(from); }
UNPAD_INLINE F32 load_weights(const uint16_t* from) { return load_half(from); }

// out[row][0, 16) += x[row][0, count) times a strip. Prefetches `ahead` bytes past what it reads.
template <int kRows, class Element>
UNPAD_INLINE void multiply_strip(const float* const* x, int first, int count, const Element* strip,
                                 float* const* out, int column, int ahead) {
  F32 acc[kRows][kVectors];
  UNPAD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    acc[i / kVectors][i % kVectors] = load(out[i / kVectors] + column + i % kVectors * kLanes);
  for (int64_t input = first; input < first + count; ++input, strip += kStrip) {
    if (ahead) __builtin_prefetch((const uint8_t*)strip + ahead);
    F32 weights[kVectors];
    UNPAD_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load_weights(strip + v * kLanes);
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const F32 value = splat(x[r][input]);
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) fma_in_place(acc[r][v], weights[v], value);
    }
  }
  UNPAD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    store(out[i / kVectors] + column + i % kVectors * kLanes, acc[i / kVectors][i % kVectors]);
}

// Calls body.operator()<rows, the type of the weights>().
template <class Body>
UNPAD_INLINE void with_tile(const Lora& lora, int rows, const Body& body) {
  with_constant<kLoraTileRows>(rows, [&](auto count) __attribute__((always_inline)) {
    lora.half ? body.template operator()<count(), uint16_t>()
              : body.template operator()<count(), float>();
  });
}

void shrink_tile(const Lora& lora, const float* const* x, int width, float* const* hidden,
                 int rows) {
  for (int r = 0; r < rows; ++r) std::fill_n(hidden[r], lora.rank, 0.0f);
  with_tile(lora, rows, [&]<int kRows, class Element>() {
    for (int column = 0; column < lora.rank; column += kStrip) {
      const Element* strip = (const Element*)lora.weights + int64_t{column} * width;
      multiply_strip<kRows>(x, 0, width, strip, hidden, column, kAheadBytes);
    }
  });
  for (int r = 0; r < rows; ++r) {
    for (int i = 0; i < lora.rank; i += kLanes)
      store(hidden[r] + i, load(hidden[r] + i) * load(lora.scales + i));
  }
}

UNPAD_INLINE void prefetch_part(const uint8_t* start, int64_t bytes, int part, int parts) {
  const uint32_t lines = (bytes + 63) >> 6, each = (lines + parts - 1) / parts;
  for (uint32_t line = each * part, end = std::min(line + each, lines); line < end; ++line)
    __builtin_prefetch(start + int64_t{line} * 64, 0, 2);
}

}  // namespace

template <>
void prefetch_loras<kIsa>(const LoraBatch& batch, int panel, int panels, int part, int parts) {
  for (const AdapterRows& group : batch.rows) {
    const Lora& lora = batch.loras[group.adapter];
    if (!lora.rank) continue;
    const Lora::Strip* next = lora.strips + 2 * (panel + 1);
    __builtin_prefetch(next + 8);
    if (panel + 1 < panels)
      prefetch_part(lora.weights + next->offset, next[2].offset - next->offset, part, parts);
    prefetch_part(lora.weights + lora.strips[2 * panels].offset, lora.following_bytes,
                  panel * parts + part, panels * parts);
  }
}

template <>
void shrink_rows<kIsa>(const LoraBatch& batch, int task, const Norm& norm, const Rows& x,
                       float* scratch) {
  const AdapterRows* group = batch.rows.data();
  while (task >= batch.tasks(*group)) task -= batch.tasks(*group++);
  const Tiling tiles(group->rows.size(), kLoraTileRows);
  const float* inputs[kLoraTileRows];
  float* hidden[kLoraTileRows];
  for (int r = 0; r < tiles.size(task); ++r, scratch += round_up(x.width, kBlock)) {
    const int row = group->rows[tiles.start(task) + r];
    if (norm.group) norm_row<kIsa>(norm, x[row], x.width, scratch);
    inputs[r] = norm.group ? scratch : x[row], hidden[r] = batch.hidden[row];
  }
  shrink_tile(batch.loras[group->adapter], inputs, x.width, hidden, tiles.size(task));
}

template <>
void expand_rows<kIsa>(const LoraBatch& batch, int panel, int first, int end, float* sums) {
  for (const AdapterRows& group : batch.rows) {
    const Lora& lora = batch.loras[group.adapter];
    if (!lora.rank) continue;
    const int32_t *row = group.rows.data(), *stop = row + group.rows.size();
    if (stop[-1] >= end) stop = std::lower_bound(row, stop, end);
    if (*row < first) row = std::lower_bound(row, stop, first);
    for (; row < stop; row += kLoraTileRows) {
      with_tile(lora, stop - row, [&]<int kRows, class Element>() {
        const float* hidden[kRows];
        float* out[kRows];
        UNPAD_UNROLL
        for (int r = 0; r < kRows; ++r)
          hidden[r] = batch.hidden[row[r]], out[r] = sums + (row[r] - first) * kPanel;
        for (int half = 0; half < 2; ++half) {
          const Lora::Strip strip = lora.strips[2 * panel + half];
          const auto* weights = (const Element*)(lora.weights + strip.offset);
          multiply_strip<kRows>(hidden, strip.first, strip.count, weights, out, half * kStrip, 0);
        }
      });
    }
  }
}

}  // namespace unpad
