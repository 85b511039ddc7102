// An adapter's matrices for one projection, as Python packs them (kernels/lora.h).
#pragma once

#include <vector>

#include "bindings/bindings.h"
#include "kernels/lora.h"

namespace unpad {

class PackedLora {
 public:
  // `ranges` has the first of A's outputs, and their count, for each strip of B.
  PackedLora(int inputs, bool half, Array<const uint8_t> weights, Array<const float> scales,
             Array<const int32_t, 2> ranges, int64_t following_bytes)
      : inputs_(inputs),
        half_(half),
        weights_(weights),
        scales_(scales.data(), scales.data() + scales.size()),
        following_bytes_(following_bytes) {
    require(inputs >= 1 && inputs <= 1 << 24 && !scales_.empty() && scales_.size() <= 1 << 20 &&
                scales_.size() % kStrip == 0 && ranges.shape(1) == 2 && following_bytes >= 0,
            "an adapter's shape is out of range");
    const int64_t rank = scales_.size(), input_bytes = Lora{.half = half}.input_bytes();
    int64_t offset = rank / kStrip * inputs * input_bytes;
    for (size_t i = 0; i < ranges.shape(0); ++i) {
      const int first = ranges(i, 0), count = ranges(i, 1);
      require(first >= 0 && count >= 0 && first <= rank - count, "a strip is outside the rank");
      strips_.push_back({first, count, offset});
      offset += count * input_bytes;
    }
    strips_.push_back({0, 0, offset});
    require(int64_t(weights.size()) == offset, "an adapter's weights have the wrong size");
  }

  // Valid for as long as this object.
  Lora view(const Matrix& matrix, int heads) const {
    require(inputs_ == matrix.inputs && int64_t(strips_.size()) == 2 * matrix.panels() / heads + 1,
            "an adapter does not fit its matrix");
    return {int(scales_.size()), half_,          weights_.data(),
            scales_.data(),      strips_.data(), std::min(following_bytes_, kMaxFollowingBytes)};
  }

 private:
  static constexpr int64_t kMaxFollowingBytes = 128 << 10;  // more would leave the cache again

  int inputs_;
  bool half_;
  Array<const uint8_t> weights_;
  std::vector<float> scales_;
  int64_t following_bytes_;
  std::vector<Lora::Strip> strips_;
};

// The adapters of one instruction.
struct ProjectionLoras {
  std::vector<PackedLora> owned;
  std::vector<Lora> by_adapter;
  int max_rank = 0;

  ProjectionLoras(const std::vector<const PackedLora*>& given, const Matrix& matrix,
                  int heads = 1) {
    owned.reserve(given.size());
    for (const PackedLora* it : given) {
      by_adapter.push_back(it ? owned.emplace_back(*it).view(matrix, heads) : Lora{});
      max_rank = std::max(max_rank, by_adapter.back().rank);
    }
  }
};

// The same for a HeadLinear. An adapter gives a matrix for each head, or none.
struct HeadLoras {
  std::vector<ProjectionLoras> owned;
  std::vector<const Lora*> by_head;
  int max_rank = 0;

  HeadLoras(const std::vector<std::vector<const PackedLora*>>& given, const Matrix& matrix,
            int heads) {
    owned.reserve(heads);
    for (int head = 0; head < heads; ++head) {
      std::vector<const PackedLora*> own;
      for (const auto& it : given) {
        require(it.empty() || int(it.size()) == heads, "an adapter does not fit the heads");
        own.push_back(it.empty() ? nullptr : it[head]);
      }
      by_head.push_back(owned.emplace_back(own, matrix, heads).by_adapter.data());
      max_rank = std::max(max_rank, owned.back().max_rank);
    }
  }
};

}  // namespace unpad
