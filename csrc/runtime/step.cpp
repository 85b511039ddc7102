#include "runtime/step.h"

#include <algorithm>

#include "kernels/attention.h"
#include "runtime/check.h"

namespace unpad {
namespace {

bool all_in_range(std::span<const int32_t> values, int low, int end) {
  return std::all_of(values.begin(), values.end(), [&](int x) { return low <= x && x < end; });
}

bool valid_offsets(const Indices& offsets, size_t total) {
  return !offsets.empty() && offsets.front() == 0 && size_t(offsets.back()) == total &&
         std::is_sorted(offsets.begin(), offsets.end());
}

bool ascends(const Indices& values) {
  return std::adjacent_find(values.begin(), values.end(), std::greater_equal<>()) == values.end();
}

void index_images(Step& step, const StepLimits& limits) {
  RowIndices& all = step.all;
  const size_t rows = all.tokens.size(), count = step.image_rows.size();
  require(all.rotary.empty() || all.rotary.size() == 3 * rows,
          "each row needs three rotary positions");
  require(all_in_range(step.image_rows, 0, rows) && ascends(step.image_rows),
          "image rows are outside the step, or do not ascend");
  require(step.image_features.size() == count * step.feature_width &&
              (!count || step.feature_width >= limits.feature_width),
          "the image features have the wrong shape");
  require(step.image_visible.empty() || step.image_visible.size() == count,
          "each image row needs a last visible position");
  if (count) all.images.assign(rows, -1);
  for (size_t i = 0; i < count; ++i) all.images[step.image_rows[i]] = i;
  if (!step.image_visible.empty()) all.visible = all.positions;
  for (size_t i = 0; i < step.image_visible.size(); ++i) {
    const int row = step.image_rows[i], visible = all.visible[row] = step.image_visible[i];
    require(all.positions[row] <= visible &&
                visible <= all.positions[step.offsets[all.sequences[row] + 1] - 1],
            "full attention within a picture needs it whole in one step");
  }
}

void group_by_adapter(const Indices& adapters, RowIndices& indices) {
  std::vector<AdapterRows>& groups = indices.by_adapter;
  groups.clear();
  for (size_t row = 0; !adapters.empty() && row < indices.sequences.size(); ++row) {
    const int adapter = adapters[indices.sequences[row]];
    if (adapter < 0) continue;
    const auto group = std::find_if(groups.begin(), groups.end(),
                                    [&](const AdapterRows& it) { return it.adapter == adapter; });
    (group == groups.end() ? groups.emplace_back(AdapterRows{adapter}) : *group)
        .rows.push_back(row);
  }
}

void check_page_table(const Step& step, const PageTable& table, const BlockPool& pool) {
  require(table.offsets.size() == step.offsets.size() &&
              valid_offsets(table.offsets, table.pages.size()),
          "page offsets do not match the pages");
  require(table.copies.size() % 2 == 0 && all_in_range(table.copies, 0, pool.count),
          "a page copy is outside the pool");
  const bool has_lengths = !table.lengths.empty();
  require(has_lengths ? !pool.by_position && int(table.lengths.size()) == step.sequences() &&
                            all_in_range(table.lengths, pool.by_length, 1 << 30)
                      : !pool.by_length,
          "a page table's lengths do not fit its cache group");
  for (int sequence = 0; sequence < step.sequences(); ++sequence) {
    const int oldest = has_lengths ? 0 : step.all.positions[step.offsets[sequence]];
    const int length = has_lengths ? table.lengths[sequence]
                                   : step.all.positions[step.offsets[sequence + 1] - 1] + 1;
    const int first = pool.window ? std::max(0, oldest - pool.window + 1) / kPageTokens : 0;
    const int end = ceil_div(length, kPageTokens);
    require(end <= table.offsets[sequence + 1] - table.offsets[sequence],
            "a sequence has too few pages");
    const std::span pages(table.pages.data() + table.offsets[sequence] + first, end - first);
    require(all_in_range(pages, 0, pool.count), "a page is outside the pool");
  }
}

}  // namespace

void Step::check_and_index(const StepLimits& limits) {
  const size_t rows = all.tokens.size();
  require(rows >= 1 && rows <= size_t(limits.rows), "the step has no rows, or too many");
  require(all.positions.size() == rows, "tokens and positions differ in length");
  require(all_in_range(all.tokens, 0, limits.tokens), "a token is outside the vocabulary");
  require(all_in_range(all.positions, 0, limits.positions), "a position is out of range");
  require(valid_offsets(offsets, rows), "offsets do not match the tokens");
  require(sequences() <= limits.sequences, "the step has too many sequences");

  all.sequences.resize(rows);
  for (int sequence = 0; sequence < sequences(); ++sequence) {
    const int start = offsets[sequence], stop = offsets[sequence + 1];
    require(start < stop, "a sequence is empty");
    if (limits.full_attention) {
      require(all.positions[start] == 0, "full attention needs each sequence whole in one step");
      all.last_positions.resize(stop, stop - start - 1);
    }
    for (int row = start; row < stop; ++row) {
      require(all.positions[row] == all.positions[start] + (row - start),
              "a sequence's positions are not consecutive");
      all.sequences[row] = sequence;
    }
  }

  require(all_in_range(output_rows, 0, rows), "an output row is outside the step");
  require(ascends(output_rows), "output rows do not ascend");
  index_images(*this, limits);
  using R = RowIndices;
  for (auto field : {&R::tokens, &R::positions, &R::sequences, &R::last_positions, &R::rotary,
                     &R::images, &R::visible}) {
    const size_t width = (all.*field).size() / rows;
    (outputs.*field).clear();
    for (int row : output_rows)
      std::copy_n((all.*field).data() + row * width, width, std::back_inserter(outputs.*field));
  }

  require((adapters.empty() || int(adapters.size()) == sequences()) &&
              all_in_range(adapters, -1, limits.adapters),
          "each sequence needs one of the program's adapters, or -1");
  for (RowIndices* indices : {&all, &outputs}) group_by_adapter(adapters, *indices);

  require(tables.size() == limits.page_pools.size(), "each cache group needs one page table");
  for (size_t group = 0; group < tables.size(); ++group) {
    check_page_table(*this, tables[group], limits.page_pools[group]);
    if (!limits.page_pools[group].by_length) continue;
    for (RowIndices* rows : {&all, &outputs}) {
      for (int sequence : rows->sequences)
        rows->last_source_positions.push_back(tables[group].lengths[sequence] - 1);
    }
  }
  require(replay_rows.size() <= size_t(limits.replay_buffer.count) &&
              all_in_range(replay_rows, 0, rows),
          "replay rows do not fit the replay buffer, or are outside the step");
  if (limits.recurrent) {
    require(int(source_slots.size()) == sequences() && int(target_slots.size()) == sequences(),
            "each sequence needs a source and a target slot");
    require(all_in_range(source_slots, -1, limits.slots.count) &&
                all_in_range(target_slots, 0, limits.slots.count),
            "a slot is outside the pool");
  }
}

}  // namespace unpad
