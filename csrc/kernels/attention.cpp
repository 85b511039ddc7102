// Divides attention into tasks for the threads.
#include "kernels/attention.h"

#include "kernels/attention_block.h"

namespace unpad {
using namespace simd;

namespace {

// A task that merges partitions takes at least this many chunks of queries' outputs.
constexpr int kMergeChunks = 64;
// The most heads whose queries a thread keeps between tasks.
constexpr int kKeptHeads = 8;

// Splits the rows into blocks that can share page reads. Returns the number of blocks, and writes
// that many + 1 boundaries to `starts`.
int split_into_blocks(const Attention& op, int max_rows, int32_t* starts) {
  const RowPages& row_pages = op.row_pages;
  int blocks = 0;
  for (int row = 0; row < op.queries.count; ++row) {
    bool joins = row > 0 && row - starts[blocks - 1] < max_rows;
    if (joins && row_pages.sequences[row] != row_pages.sequences[row - 1]) {
      const int page = op.cache.first_visible(row_pages.positions[row]) / kPageTokens;
      joins = op.share_pages && page <= row_pages.positions[row - 1] / kPageTokens &&
              row_pages.pages(row)[page] == row_pages.pages(row - 1)[page];
    }
    if (!joins) starts[blocks++] = row;
  }
  starts[blocks] = op.queries.count;
  return blocks;
}

struct WorkItem {
  int block, head;
};

// In order of sequence, then head, then block. So a prefill's blocks find a head's keys in the
// cache, and in decode, what the hardware prefetches past one head's values is the next one's keys.
WorkItem work_item(const Attention& op, const int32_t* starts, int blocks, int index) {
  const auto sequence = [&](int block) { return op.row_pages.sequences[starts[block]]; };
  int first = index / op.cache.heads, end = first + 1;
  while (first > 0 && sequence(first - 1) == sequence(first)) --first;
  while (end < blocks && sequence(end) == sequence(first)) ++end;
  index -= first * op.cache.heads;
  return {first + index % (end - first), index / (end - first)};
}

}  // namespace

template <>
void attend<kIsa>(const Attention& op, const Workspace& workspace) {
  const int rows = op.queries.count, heads = op.cache.heads, chunks = op.cache.value_chunks();
  if (rows == 0) return;
  const int gqa_ratio = op.queries.width / (heads * op.cache.head_size);
  const bool integers = op.cache.type == KVCacheType::kInt16;
  float* const partials = (float*)op.shared;
  int32_t* const starts = (int32_t*)(partials + SoftmaxAccumulator::floats(kMaxPartials, chunks));
  const int blocks = split_into_blocks(op, block_rows(gqa_ratio), starts);
  const int work_items = blocks * heads;
  const auto block_of = [&](WorkItem item, float* scratch) {
    return QueryBlock(op, starts[item.block], starts[item.block + 1], item.head, scratch);
  };

  int first_partition = INT32_MAX, end_partition = 0;
  for (int row = 0; row < rows; ++row) {
    first_partition = std::min(
        first_partition, op.cache.first_visible(op.row_pages.positions[row]) / kPartitionTokens);
    end_partition = std::max(end_partition, op.last_visible()[row] / kPartitionTokens + 1);
  }
  const int64_t queries = int64_t{rows} * heads * gqa_ratio;
  const int partitions_per_wave = kMaxPartials / queries - 1;
  ThreadPool& pool = workspace.pool;
  const bool split = pool.threads() > 1 && work_items < 8 * pool.threads() &&
                     partitions_per_wave >= 2 && end_partition - first_partition > 1;
  if (!split) {
    return pool.run(work_items, [&](int item, int thread) {
      float* const scratch = workspace.scratch<float>(thread);
      const QueryBlock block = block_of(work_item(op, starts, blocks, item), scratch);
      const QueryBlock next_block =
          block_of(work_item(op, starts, blocks, (item + 1) % work_items), scratch);
      const SoftmaxAccumulator sum = block.scratch_accumulator(0);
      const SoftmaxAccumulator current = block.scratch_accumulator(1);
      block.load_queries();
      next_block.prefetch_queries();
      block.start(sum, 0, sum.queries);
      for (int partition = block.first_partition(); partition < block.end_partition();
           ++partition) {
        if (partition + 1 < block.end_partition())
          block.attend_partition(partition, current, block, partition + 1);
        else
          block.attend_partition(partition, current, next_block, next_block.first_partition());
        sum.merge(current, integers, 0, sum.queries);
      }
      block.write_output(sum, 0, sum.queries);
    });
  }

  // Too few blocks to occupy the threads, so split the keys too (flash decoding), as many
  // partitions per wave as `partials` holds. Slot 0 of `partials` is the merged result so far.
  const auto partial = [&](WorkItem item, int slot) {
    const int before = (item.head * rows + starts[item.block]) * gqa_ratio;
    return partials + SoftmaxAccumulator::floats(slot * queries + before, chunks);
  };
  // Tasks take a partition's heads in turn, since those lie side by side in each page. So a thread
  // divides its scratch, to keep several heads' queries.
  const int64_t head_floats =
      std::min(rows, block_rows(gqa_ratio)) * gqa_ratio * query_scratch_floats(op.cache);
  const int kept_heads =
      op.cache.latent ? 1 : std::max(1, std::min(block_rows(gqa_ratio) / rows, kKeptHeads));
  int16_t loaded[ThreadPool::kMaxThreads * kKeptHeads];  // which block and head each part holds
  std::fill_n(loaded, pool.threads() * kKeptHeads, -1);
  const int merge_parts = std::min<int>(ceil_div(pool.threads(), work_items),
                                        ceil_div(gqa_ratio * chunks, kMergeChunks));
  for (int wave = first_partition; wave < end_partition; wave += partitions_per_wave) {
    const int partitions = std::min(partitions_per_wave, end_partition - wave);
    const auto item_of = [&](int task) {
      return WorkItem{task / heads / partitions % blocks, task % heads};
    };
    pool.run(work_items * partitions, [&](int task, int thread) {
      const WorkItem item = item_of(task);
      const int partition = task / heads % partitions, kept = item.head % kept_heads;
      float* const scratch = workspace.scratch<float>(thread) + kept * head_floats;
      const QueryBlock block = block_of(item, scratch);
      const int id = item.block * heads + item.head;
      if (std::exchange(loaded[thread * kKeptHeads + kept], id) != id) block.load_queries();
      block.attend_partition(wave + partition, block.accumulator(partial(item, 1 + partition)),
                             block_of(item_of(task + 1), scratch),
                             wave + (task + 1) / heads % partitions);
    });
    pool.run(work_items * merge_parts, [&](int task, int thread) {
      const WorkItem item{task / merge_parts / heads, task / merge_parts % heads};
      const int part = task % merge_parts;
      const QueryBlock block = block_of(item, workspace.scratch<float>(thread));
      const SoftmaxAccumulator sum = block.accumulator(partial(item, 0));
      const int first = sum.queries * part / merge_parts,
                end = sum.queries * (part + 1) / merge_parts;
      if (wave == first_partition) block.start(sum, first, end);
      for (int partition = 0; partition < partitions; ++partition)
        sum.merge(block.accumulator(partial(item, 1 + partition)), integers, first, end);
      if (wave + partitions == end_partition) block.write_output(sum, first, end);
    });
  }
}

}  // namespace unpad
