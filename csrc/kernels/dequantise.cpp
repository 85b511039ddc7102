// GGUF's blocks as floats, for whatever does not run on the packed matrices.
#include "kernels/gguf_blocks.h"
#include "kernels/quantised_weights.h"

namespace unpad {
using namespace simd;

namespace {

float widen(uint16_t half) {
  const uint16_t lanes[kLanes] = {half};
  return load_half(lanes)[0];
}

template <Format kFormat>
void dequantise_grid(const uint8_t* from, float* out) {
  constexpr QuantLayout q = quant_layout(kFormat);
  constexpr int kEntryWeights = kBlock / q.grid.lookups, kGroupWeights = kBlock / q.groups;
  constexpr Codebook kCodebook = codebook(kFormat);
  GridSuperblock superblock;
  read_superblock<kFormat>(from, superblock);
  const float unit = widen(superblock.scale) * q.grid.unit;
  for (int first = 0; first < 8 * kBlock; first += kEntryWeights) {
    const float scale = unit * (2 * superblock.sub_scales[first / kGroupWeights] + 1);
    const uint32_t entry = kCodebook.grid[superblock.indices[first / kEntryWeights]];
    const int signs = superblock.signs[first / 8] >> first % 8;
    for (int i = 0; i < kEntryWeights; ++i)
      *out++ = scale * kCodebook.values[(entry >> (i % 4 * 8 + i / 4 * 4) & 15) | (signs >> i & 1)];
  }
}

template <Format kFormat>
void dequantise_quants(const uint8_t* from, float factor, float* __restrict out) {
  constexpr QuantLayout q = quant_layout(kFormat);
  constexpr int kGroupWeights = kBlock / q.groups;
  Superblock superblock;
  read_superblock<kFormat>(from, superblock);
  const float super_scale = q.has_header() ? widen(superblock.scale) : 0;
  const float super_min = q.has_mins() ? widen(superblock.minimum) : 0;
  for (int group = 0; group < q.superblock_blocks * q.groups; ++group) {
    float scale = super_scale, minimum = super_min;
    if constexpr (!q.has_header()) {
      scale = float8_scales<q.scaling>(I32{} + superblock.sub_scales[group])[0];
    } else if constexpr (q.scale_and_min_share_byte()) {
      scale *= superblock.sub_scales[group] & 15, minimum *= superblock.sub_scales[group] >> 4 & 15;
    } else if constexpr (q.scaling == Scaling::kSubScaled) {
      scale *= superblock.sub_scales[group];
      if (q.has_mins()) minimum *= superblock.sub_mins[group];
    }
    for (int i = group * kGroupWeights; i < (group + 1) * kGroupWeights; ++i) {
      const int quant = superblock.quants[i] << (q.coding == Coding::kSigns);
      const int level =
          q.coding == Coding::kCodebook ? codebook(kFormat).values[quant] : quant - q.zero_point;
      out[i] = q.has_mins() ? scale * level + minimum : scale * level;
      if (q.has_channel_factors()) out[i] *= factor;
    }
  }
}

}  // namespace

template <>
void dequantise<kIsa>(Format format, const uint8_t* from, int64_t count, float* out) {
  const int bytes = superblock_file_bytes(format), inputs = superblock_inputs(format);
  with_format(format, [&]<Format kFormat>() {
    for (; count > 0; --count, from += bytes, out += inputs) {
      if constexpr (quant_layout(kFormat).coding == Coding::kGrid)
        dequantise_grid<kFormat>(from, out);
      else
        dequantise_quants<kFormat>(from, channel_factor(format, from), out);
    }
  });
}

}  // namespace unpad
