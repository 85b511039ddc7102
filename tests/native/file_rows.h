// Random weights as a checkpoint stores them.
#pragma once

#include "harness.h"
#include "kernels/matrix.h"

namespace unpad::test {

// Weight rows in a checkpoint's layout: random bytes, except that scales have a realistic size.
struct FileRows {
  static constexpr int kRandom = -1;

  // For quantised formats, `byte` sets every byte except the high byte of each scale.
  FileRows(Format format, int channels, int inputs, int byte = kRandom)
      : format(format),
        inputs(inputs),
        bytes(int64_t{channels} * inputs * superblock_file_bytes(format) /
              superblock_inputs(format)),
        memory(bytes),
        rows{format == Format::kBf12 ? Format::kBf16 : format,
             memory.data,
             channels,
             bytes / channels,
             0,
             -1} {
    const int size = format == Format::kF32 ? 4
                     : is_quantised(format) ? superblock_file_bytes(format)
                                            : 2;
    for (uint8_t* superblock = memory.data; superblock < memory.data + bytes; superblock += size) {
      for (int i = 0; i < size; ++i) superblock[i] = byte == kRandom ? random_bits() : byte;
      if (!is_quantised(format)) {
        const int top = format == Format::kF16 ? 0x30 : 0x3c;
        superblock[size - 1] = top + random_bits() % 3 + (random_bits() & 0x80);
        // Zeros, and weights too small for their block's table.
        if (format == Format::kBf12 && random_bits() % 300 == 0)
          superblock[1] &= random_bits() % 2 * 0x8f;
        continue;
      }
      set_scales(superblock, size);
    }
  }

  const Format format;
  const int inputs;
  const int64_t bytes;
  const Buffer memory;
  const SourceRows rows;

 private:
  void set_scales(uint8_t* superblock, int size) const {
    using enum Format;
    if (format == kMxfp4) {
      superblock[0] = 118 + random_bits() % 4;
    } else if (format == kNvfp4) {
      for (int group = 0; group < 4; ++group) superblock[group] = random_bits() % 24;
    } else if (format == kIq1M) {
      superblock[size - 1] = (superblock[size - 1] & 0x8f) | 0x10;
    } else {
      const int halves = quant_layout(format).has_mins() ? 2 : 1;
      const bool last = format == kQ2K || format == kQ3K || format == kQ6K || format == kTq1_0 ||
                        format == kTq2_0;
      for (int half = 0; half < halves; ++half)
        superblock[(last ? size - 2 * halves : 0) + 2 * half + 1] = 0x18 | (random_bits() & 0x87);
    }
  }
};

}  // namespace unpad::test
