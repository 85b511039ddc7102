// The layout of a training batch: a forest of segments, each a run of rows that continues its
// parent. Plain packing is a forest in which every segment is a root.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "runtime/check.h"

namespace unpad::train {

struct Segment {
  int64_t index, start, end;
  int64_t parent = -1;
  int64_t depth = 0, position = 0;  // the number of ancestors, and of their rows
  bool has_children = false;

  int64_t length() const { return end - start; }
};

// In depth-first order, so a tree's segments are adjacent and a first child follows its parent.
struct Forest {
  std::vector<Segment> segments;
  int64_t tokens;
};

// `offsets` has each segment's start, then the number of tokens (cu_seqlens).
inline Forest packed_sequences(const std::vector<int64_t>& offsets, int64_t tokens) {
  require(offsets.size() > 1 && offsets.front() == 0 && offsets.back() == tokens &&
              std::is_sorted(offsets.begin(), offsets.end()),
          "offsets must rise from 0 to the number of tokens");
  Forest forest{{}, tokens};
  for (size_t end = 1; end < offsets.size(); ++end)
    forest.segments.push_back({int64_t(end - 1), offsets[end - 1], offsets[end]});
  return forest;
}

// Gives the segments their parents. An empty segment is dropped, and its parent takes its children.
inline Forest with_parents(const Forest& packed, const std::vector<int64_t>& parents) {
  require(parents.size() == packed.segments.size(), "parents must have one entry for each segment");
  struct Ancestor {
    int64_t given, kept;  // its index in `packed`, and the index that its children get as parent
  };
  std::vector<Ancestor> path{{-1, -1}};
  Forest forest{{}, packed.tokens};
  for (Segment segment : packed.segments) {
    const int64_t given = segment.index;
    while (!path.empty() && path.back().given != parents[given]) path.pop_back();
    if (path.empty())
      throw std::invalid_argument("parents[" + std::to_string(given) + "] is " +
                                  std::to_string(parents[given]) +
                                  ": segments must be in depth-first order, so each parent is -1, "
                                  "the segment before, or one of its ancestors");
    segment.index = forest.segments.size(), segment.parent = path.back().kept;
    path.push_back({given, segment.length() ? segment.index : segment.parent});
    if (!segment.length()) continue;
    if (segment.parent >= 0) {
      Segment& parent = forest.segments[segment.parent];
      parent.has_children = true;
      segment.depth = parent.depth + 1, segment.position = parent.position + parent.length();
    }
    forest.segments.push_back(segment);
  }
  return packed.tokens ? forest : packed;
}

}  // namespace unpad::train
