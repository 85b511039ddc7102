#include "kernels/attention.h"

#include "kernels/float_tile.h"
#include "kernels/rotary.h"
#include "simd/math.h"

namespace unpad {
using namespace simd;

namespace {

template <bool kKeys>
struct Q8Weights {
  static constexpr int kBlockBytes = kPageTokens * (kStrip + 4);
  static UNPAD_INLINE F32 at(const uint8_t* block, int64_t pair, int odd, int vector) {
    const int64_t input = 2 * pair + odd;
    const float* scales = (const float*)block;
    const F32 levels =
        to_float(load_int8(block + 4 * kPageTokens + input * kStrip + vector * kLanes));
    return levels * (kKeys ? load(scales + vector * kLanes) : splat(scales[input]));
  }
};

// Softmax-weighted sums of some keys' values, not yet divided by the weights' total.
struct Mixture {
  float* values;  // [chunk][query][32]
  int queries, chunks;

  static int64_t floats(int queries, int chunks) { return queries * (chunks * kStrip + 16); }
  float* chunk(int index, int query) const { return values + (index * queries + query) * kStrip; }
  float& peak(int query) const { return chunk(chunks, 0)[2 * query]; }
  float& total(int query) const { return chunk(chunks, 0)[2 * query + 1]; }

  void clear() const {
    std::fill_n(values, chunks * queries * kStrip, 0.0f);
    for (int query = 0; query < queries; ++query) peak(query) = -kInfinity, total(query) = 0;
  }

  void merge(const Mixture& next) const {
    for (int query = 0; query < queries; ++query) {
      if (next.total(query) == 0) continue;
      const F32 top = max(splat(peak(query)), splat(next.peak(query)));
      const F32 kept = exp(peak(query) - top), added = exp(next.peak(query) - top);
      peak(query) = top[0];
      total(query) = total(query) * kept[0] + next.total(query) * added[0];
      for (int index = 0; index < chunks; ++index) {
        float *to = chunk(index, query), *from = next.chunk(index, query);
        for (int i = 0; i < kStrip; i += kLanes)
          store(to + i, fma(load(from + i), added, load(to + i) * kept));
      }
    }
  }
};

// Neighbouring queries that see the same page.
struct Run {
  const uint8_t* keys;
  int page, first_query, end_query;
  int depth;  // keys in use; those past them may be another request's, and NaN
};

using Streams = std::pair<const uint8_t*, const uint8_t*>;

// Some consecutive rows' queries for one head of keys.
class Block {
 public:
  Block(const Attention& op, int first_row, int end_row, int head, float* scratch)
      : op_(op),
        cache_(op.cache),
        first_row_(first_row),
        rows_(end_row - first_row),
        head_(head),
        group_(op.queries.width / (cache_.heads * cache_.head_size)),
        count_(rows_ * group_),
        scores_(scratch),
        queries_{scratch + count_ * kSpan, count_, cache_.chunks()} {
    for (int row = 0; row < rows_; ++row) {
      first_key_ = std::min(first_key_, cache_.first_visible(position(row)));
      last_key_ = std::max(last_key_, position(row));
    }
  }

  int first_span() const { return first_key_ / kSpan; }
  int end_span() const { return last_key_ / kSpan + 1; }
  Mixture mixture(float* memory) const { return {memory, count_, cache_.chunks()}; }
  Mixture scratch_mixture(int index) const {
    const int64_t start = cache_.chunks() * count_ * kStrip;
    return mixture(queries_.values + start + index * Mixture::floats(count_, cache_.chunks()));
  }

  void read_queries() const {
    for (int query = 0; query < count_; ++query) {
      const int row = first_row_ + query / group_;
      float rotated[kMaxHeadSize];
      read_head(op_.queries[row] + column(query), cache_.head_size, op_.angles, row, rotated);
      for (int i = 0; i < cache_.chunks() * kStrip; i += kLanes)
        store(queries_.chunk(i / kStrip, query) + i % kStrip, load(rotated + i) * op_.scale);
    }
  }

  // `then` is the block that this thread is likely to take next.
  void mix_span(int span, const Mixture& out, const Block& then) const {
    out.clear();
    const int begin = std::max(span * kSpanPages, first_key_ / kPageTokens);
    const int end = std::min((span + 1) * kSpanPages, last_key_ / kPageTokens + 1);
    Run runs[kSpanPages * kBlockQueries];
    int count = 0;
    for (int page = begin; page < end; ++page) count += find_runs(page, runs + count);

    // The pieces in the order of use: the runs' keys, their values, then the first keys to come.
    const auto piece = [&](int index) {
      if (index < count) return runs[index].keys;
      if (index < 2 * count) return runs[index - count].keys + cache_.key_bytes();
      const int page = end + index - 2 * count, beyond = page - last_key_ / kPageTokens - 1;
      const uint8_t* next =
          beyond < 0 ? keys(0, page) : then.keys(0, then.first_key_ / kPageTokens + beyond);
      return next ? next : runs[count - 1].keys;
    };
    // Pieces lie far apart, so each product fetches half of the next and half of the one after.
    // Two streams read a sixth faster than one.
    const auto after = [&](int index) {
      return Streams{piece(index + 1) + cache_.chunks() * cache_.chunk_bytes() / 2,
                     piece(index + 2)};
    };
    for (int index = 0; index < count; ++index) {
      const Run& run = runs[index];
      Streams ahead = after(index);
      multiply<true>(run, ahead, [&](int query) {
        return FloatTile{queries_.chunk(0, query), count_ * kStrip,         run.keys,
                         cache_.head_size,         scores(run.page, query), false};
      });
    }
    weigh(span, out);
    for (int index = 0; index < count; ++index) {
      const Run& run = runs[index];
      Streams ahead = after(count + index);
      for (int chunk = 0; chunk < cache_.chunks(); ++chunk) {
        const uint8_t* values = run.keys + cache_.key_bytes() + chunk * cache_.chunk_bytes();
        multiply<false>(run, ahead, [&](int query) {
          return FloatTile{scores(run.page, query), 0,   values, run.depth,
                           out.chunk(chunk, query), true};
        });
      }
    }
  }

  void write_output(const Mixture& mixture) const {
    for (int query = 0; query < count_; ++query) {
      float* out = op_.out[first_row_ + query / group_] + column(query);
      const float inverse = 1 / mixture.total(query);
      for (int i = 0; i < cache_.head_size; i += kLanes) {
        const F32 sum = load(mixture.chunk(i / kStrip, query) + i % kStrip);
        store_first(out + i, sum * inverse, cache_.head_size - i);
      }
    }
  }

 private:
  int position(int row) const { return op_.places.positions[first_row_ + row]; }
  int column(int query) const { return (head_ * group_ + query % group_) * cache_.head_size; }
  float* scores(int page, int query) const {
    return scores_ + (unsigned(page) % kSpanPages * count_ + query) * kPageTokens;
  }

  // Null if the row sees nothing of the page.
  const uint8_t* keys(int row, int page) const {
    const int last = position(row);
    if (page > last / kPageTokens || page < cache_.first_visible(last) / kPageTokens)
      return nullptr;
    return cache_.keys(op_.places.pages(first_row_ + row)[page], head_);
  }

  // Returns how many there are.
  int find_runs(int page, Run* runs) const {
    int count = 0;
    for (int first = 0, last = 0; first < rows_; first = ++last) {
      const uint8_t* shared = keys(first, page);
      if (!shared) continue;
      int newest = position(first);
      while (last + 1 < rows_ && keys(last + 1, page) == shared)
        newest = std::max(newest, position(++last));
      const int depth = std::min(kPageTokens, newest + 1 - page * kPageTokens);
      runs[count++] = {shared, page, first * group_, (last + 1) * group_, depth};
    }
    return count;
  }

  template <bool kKeys, class MakeTile>
  void multiply(const Run& run, Streams& ahead, const MakeTile& make_tile) const {
    const int end = run.end_query, tiles = ceil_div(end - run.first_query, kFloatTileRows);
    const int whole = cache_.chunk_bytes(),
              bytes = tiles == 1 ? whole : (whole + tiles - 1) / tiles;
    const int share = bytes * (kKeys ? cache_.chunks() : 1) / 2;
    for (int query = run.first_query; query < end; query += kFloatTileRows) {
      const int queries = std::min(kFloatTileRows, end - query);
      const Prefetch prefetch{ahead.first, bytes};
      FloatTile tile = make_tile(query);
      tile.also_fetched = ahead.second;
      if (cache_.type == CacheType::kQ8_0)
        multiply_floats<Q8Weights<kKeys>>(queries, tile, prefetch);
      else if (cache_.type == CacheType::kFloat16)
        multiply_floats<F16Weights>(queries, tile, prefetch);
      else
        multiply_floats<F32Weights>(queries, tile, prefetch);
      ahead.first += share, ahead.second += share;
    }
  }

  // The keys of a span that a row sees, and their pages.
  struct Sight {
    int first, last, first_page, end_page;
  };
  Sight sight(int span, int row) const {
    const int first = std::max(span * kSpan, cache_.first_visible(position(row)));
    const int last = std::min(span * kSpan + (kSpan - 1), position(row));
    return {first, last, first / kPageTokens, last / kPageTokens + 1};
  }

  // Turns scores into weights, which are 0 for keys that a query does not see. Peaks come first,
  // for all the queries: each ends in a long chain, and the next one's work hides it.
  void weigh(int span, const Mixture& out) const {
    const auto for_each_query = [&](const auto& body) {
      for (int row = 0; row < rows_; ++row) {
        const Sight seen = sight(span, row);
        for (int head = 0; head < group_ && seen.first <= seen.last; ++head)
          body(row * group_ + head, row, head, seen);
      }
    };
    for_each_query([&](int query, int row, int head, const Sight& seen) {
      bias_and_hide(query, row, head, seen);
      F32 peak = splat(-kInfinity);
      for (int page = seen.first_page; page < seen.end_page; ++page) {
        const float* at = scores(page, query);
        F32 highest = load(at);
        for (int i = kLanes; i < kPageTokens; i += kLanes) highest = max(load(at + i), highest);
        peak = max(highest, peak);
      }
      out.peak(query) = reduce_max(peak);
    });
    for_each_query([&](int query, int, int, const Sight& seen) {
      const F32 peak = splat(out.peak(query));
      F32 total{};
      for (int page = seen.first_page; page < seen.end_page; ++page) {
        change_scores(page, query, [&](F32 x, I32) {
          const F32 weight = exp_below_88(x - peak);
          total += weight;
          return weight;
        });
      }
      out.total(query) = reduce_sum(total);
    });
  }

  void bias_and_hide(int query, int row, int head, const Sight& seen) const {
    if (op_.slopes) {
      const F32 slope = splat(op_.slopes[head_ * group_ + head]);
      const int own = position(row);
      for (int page = seen.first_page; page < seen.end_page; ++page)
        change_scores(page, query,
                      [&](F32 x, I32 key) { return fma(slope, to_float(key - own), x); });
    }
    const auto hide = [&](F32 x, I32 key) {
      return key < seen.first ? -kInfinity : key > seen.last ? -kInfinity : x;
    };
    if (seen.first % kPageTokens) change_scores(seen.first_page, query, hide);
    if (seen.last % kPageTokens != kPageTokens - 1) change_scores(seen.end_page - 1, query, hide);
  }

  template <class Change>
  void change_scores(int page, int query, const Change& change) const {
    float* at = scores(page, query);
    for (int i = 0; i < kPageTokens; i += kLanes)
      store(at + i, change(load(at + i), lane_indices() + (page * kPageTokens + i)));
  }

  const Attention& op_;
  const Cache cache_;
  const int first_row_, rows_, head_, group_, count_;
  float* const scores_;  // [page of the span][query][32]
  const Mixture queries_;
  int first_key_ = INT32_MAX, last_key_ = 0;
};

// Cuts the rows into blocks that can share pages. Returns how many; `starts` gets one more.
int cut_into_blocks(const Attention& op, int most_rows, int32_t* starts) {
  const Places& places = op.places;
  int blocks = 0;
  for (int row = 0; row < op.queries.count; ++row) {
    bool joins = row > 0 && row - starts[blocks - 1] < most_rows;
    if (joins && places.sequences[row] != places.sequences[row - 1]) {
      const int page = op.cache.first_visible(places.positions[row]) / kPageTokens;
      joins = op.share_pages && page <= places.positions[row - 1] / kPageTokens &&
              places.pages(row)[page] == places.pages(row - 1)[page];
    }
    if (!joins) starts[blocks++] = row;
  }
  starts[blocks] = op.queries.count;
  return blocks;
}

}  // namespace

template <>
void attend<kIsa>(const Attention& op, const Workspace& workspace) {
  const int rows = op.queries.count, heads = op.cache.heads, chunks = op.cache.chunks();
  if (rows == 0) return;
  const int group = op.queries.width / (heads * op.cache.head_size);
  float* const waiting = (float*)op.shared;
  int32_t* const starts = (int32_t*)(waiting + Mixture::floats(kWaitingResults, chunks));
  const int blocks = cut_into_blocks(op, block_rows(group), starts), units = blocks * heads;
  const auto block_of = [&](int unit, int thread) {
    return Block(op, starts[unit % blocks], starts[unit % blocks + 1], unit / blocks,
                 workspace.scratch<float>(thread));
  };

  int first_span = INT32_MAX, end_span = 0;
  for (int row = 0; row < rows; ++row) {
    first_span = std::min(first_span, op.cache.first_visible(op.places.positions[row]) / kSpan);
    end_span = std::max(end_span, op.places.positions[row] / kSpan + 1);
  }
  const int64_t queries = int64_t{rows} * heads * group;
  const int spans_per_wave = kWaitingResults / queries - 1;
  ThreadPool& pool = workspace.pool;
  const bool split = pool.threads() > 1 && units < 8 * pool.threads() && spans_per_wave >= 2 &&
                     end_span - first_span > 1;
  if (!split) {
    return pool.run(units, [&](int unit, int thread) {
      const Block block = block_of(unit, thread), then = block_of((unit + 1) % units, thread);
      const Mixture sum = block.scratch_mixture(0), part = block.scratch_mixture(1);
      block.read_queries();
      sum.clear();
      for (int span = block.first_span(); span < block.end_span(); ++span) {
        block.mix_span(span, part, then);
        sum.merge(part);
      }
      block.write_output(sum);
    });
  }

  // Too few blocks to go round, so spans are tasks too. Layer 0 of `waiting` is the running sum.
  const auto result = [&](int unit, int layer) {
    const int before = (unit / blocks * rows + starts[unit % blocks]) * group;
    return waiting + Mixture::floats(layer * queries + before, chunks);
  };
  for (int wave = first_span; wave < end_span; wave += spans_per_wave) {
    const int spans = std::min(spans_per_wave, end_span - wave);
    pool.run(units * spans, [&](int task, int thread) {
      const int unit = task / spans, span = task % spans;
      const Block block = block_of(unit, thread), then = block_of((unit + 1) % units, thread);
      block.read_queries();
      block.mix_span(wave + span, block.mixture(result(unit, 1 + span)), then);
    });
    pool.run(units, [&](int unit, int thread) {
      const Block block = block_of(unit, thread);
      const Mixture sum = block.mixture(result(unit, 0));
      if (wave == first_span) sum.clear();
      for (int span = 0; span < spans; ++span) sum.merge(block.mixture(result(unit, 1 + span)));
      if (wave + spans == end_span) block.write_output(sum);
    });
  }
}

}  // namespace unpad
