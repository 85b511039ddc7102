// Which codebook and grid each type has. csrc/generate_codebooks.py writes the tables.
#pragma once

#include "gguf_codebooks.h"
#include "kernels/formats.h"

namespace unpad {

struct Codebook {
  const int8_t* values = nullptr;  // of the 16 codes
  const uint32_t* grid = nullptr;
};

constexpr Codebook codebook(Format format) {
  using enum Format;
  switch (format) {
    case kIq4Nl:
    case kIq4Xs:
      return {kIq4Values};
    case kMxfp4:
    case kNvfp4:
      return {kFp4Values};
    case kIq1S:
    case kIq1M:
      return {kIq1Values, kIq1Grid};
    case kIq2Xxs:
      return {kIq2XxsValues, kIq2XxsGrid};
    case kIq2Xs:
      return {kIq2XsValues, kIq2XsGrid};
    case kIq2S:
      return {kIq2SValues, kIq2SGrid};
    case kIq3Xxs:
      return {kIq3XxsValues, kIq3XxsGrid};
    case kIq3S:
      return {kIq3SValues, kIq3SGrid};
    default:
      return {};
  }
}

}  // namespace unpad
