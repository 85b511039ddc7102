// Where a matrix's blocks lie in memory.
//
// Some hardware prefetchers keep only a few lines in flight for each sequential stream. For those,
// a matrix is striped over several regions, which a thread reads in turn. Units (quantised blocks,
// or float quads) go to the streams in turn.
#pragma once

#include "kernels/matrix.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

constexpr int kStreams = stream_count(kIsa);

struct Streams {
  uint8_t* data;
  int64_t stride;

  uint8_t* unit(uint64_t index, int bytes) const {
    return data + index % kStreams * stride + index / kStreams * bytes;
  }
  uint8_t* headers() const { return data + kMaxStreams * stride; }
};

inline Streams streams_of(const Matrix& matrix) { return {matrix.data, matrix.stream_stride}; }

// How far the first stream has been read when a block's turn comes.
inline const uint8_t* stream_position(const Matrix& matrix, int64_t block) {
  return matrix.data + block * matrix.block_bytes() / kStreams;
}

}  // namespace unpad::UNPAD_SIMD
