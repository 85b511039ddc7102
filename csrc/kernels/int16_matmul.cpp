#include "kernels/int16_matmul.h"

#include "kernels/float_microkernel.h"

namespace unpad {
using namespace simd;

namespace {

template <int kRows, int kVectors>
UNPAD_INLINE void add_pair(U32 (&sums)[kRows][kVectors], const float* x, const uint8_t* weights) {
  // With no registers left for the weights, each multiply reads them from memory.
  constexpr bool kReload = (kRows + 1) * kVectors + 2 > kRegisters;
  U32 vectors[kVectors];
  UNPAD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if constexpr (kReload) asm volatile("" : "+r"(weights));
    UNPAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (r > 0 && !kReload) continue;
      U32 vector = load<U32>(weights + v * sizeof(U32));
      if constexpr (!kReload) keep_in_register(vector);
      vectors[v] = vector;
    }
    const U32 activations = splat_u32(x + r * kBlock);
    UNPAD_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums[r][v] = kHasDot ? pinned(dot_words(sums[r][v], activations, vectors[v]))
                           : add_in_place(sums[r][v], (U32)madd_words(activations, vectors[v]));
  }
}

// Rows [first_row, +kRows), in every panel. Returns how far the prefetches have got.
template <int kRows>
__attribute__((noinline)) int64_t multiply_tile(const Int16Product& op, int first_row,
                                                int64_t ahead, int64_t step) {
  constexpr int kVectors = tile_vectors(kRows, kRegisters * 3 / 4);
  constexpr int kPasses = kPanelVectors / kVectors, kPrefetches = kPasses == 1 ? 2 : 1;
  auto streams = op.prefetch.next;
  const int block_pairs = op.block_pairs;
  step /= kPasses * kPrefetches;
  for (int pass = 0; pass < op.panels * kPasses; ++pass) {
    const int panel = pass / kPasses, first = pass % kPasses * kVectors;
    float* const acc = op.acc + panel * op.acc_panel_stride + first_row * kPanel + first * kLanes;
    U32 sums[kRows][kVectors];
    UNPAD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      sums[r][v] = op.accumulate ? load<U32>(acc + r * kPanel + v * kLanes) : U32{};
    }
    const float* block = op.x + first_row * kBlock;
    const uint8_t* weights = op.weights + panel * op.panel_bytes + first * sizeof(U32);
    for (int left = op.pairs; left > 0; left -= block_pairs, block += op.x_block_stride) {
      const float* const end = block + std::min(left, block_pairs);
      UNPAD_NO_UNROLL
      for (const float* x = block; x != end; x += 2, weights += 2 * kQuadBytes) {
        UNPAD_UNROLL
        for (int pair = 0; pair < 2; ++pair) {
          if (pair < kPrefetches) {
            __builtin_prefetch(streams[0] + ahead), __builtin_prefetch(streams[1] + ahead);
            streams = {streams[2], streams[3], streams[0], streams[1]};
            ahead += step;
          }
          add_pair(sums, x + pair, weights + pair * kQuadBytes);
        }
      }
    }
    UNPAD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      store(acc + i / kVectors * kPanel + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }
  return ahead;
}

}  // namespace

template <>
void int16_matmul<kIsa>(const Int16Product& op) {
  const int tiles = ceil_div(op.rows, kFloatTileRows);
  // For every two pairs of weights, in each stream.
  const int steps = 2 * tiles * op.panels * op.pairs;
  const int step = (op.prefetch.bytes + steps - 1) / steps;
  int64_t ahead = 0;
  for (int row = 0, left = tiles; left > 0; --left) {
    // Many rows are bound by arithmetic, where a last tile of one or two is slow.
    const int size = tiles > 3 ? ceil_div(op.rows - row, left) : op.rows - row;
    with_constant<kFloatTileRows>(size, [&](auto rows) {
      ahead = multiply_tile<rows()>(op, row, ahead, step);
      row += rows();
    });
  }
}

}  // namespace unpad
