// Instructions that keep state from one step to the next: attention, convolution and scans.
#include <nanobind/stl/optional.h>

#include "bindings/instructions.h"
#include "kernels/attention.h"
#include "kernels/full_attention.h"
#include "kernels/gated_delta_rule.h"
#include "kernels/recurrent.h"

namespace unpad {

using namespace nb::literals;

namespace {

enum class AttentionKind { kCausal, kWithinImages, kFull, kCross };

struct KVCacheSpec {
  int group;
  int64_t offset;  // within a page
  int heads, head_size;
  KVCacheType type;
  int latent;
};

BlockPool checked_pool(Memory& memory, int64_t stride, int count, int window) {
  require(
      stride > 0 && stride % 64 == 0 && count > 0 && window >= 0 && stride <= memory.size() / count,
      "a pool does not fit its memory");
  return {memory.data(), stride, count, window};
}

uint8_t* checked_offset(const BlockPool& pool, int64_t offset, int64_t bytes) {
  require(pool.data && offset >= 0 && offset % 64 == 0 && offset <= pool.stride - bytes,
          "state lies outside its page or slot");
  return pool.data + offset;
}

KVCache checked_cache(int heads, int head_size, KVCacheType type, int latent) {
  require(!latent || type != KVCacheType::kBfloat16, "a latent cache cannot be bfloat16");
  require(heads >= 1 && heads <= 1 << 16 && head_size >= 1 && head_size <= kMaxHeadSize,
          "a KV cache's shape is out of range");
  const KVCache cache{nullptr, 0, heads, head_size, 0, type, latent};
  require(latent >= 0 && latent < head_size && cache.key_size() <= kMaxHeadSize,
          "a latent does not fit its head");
  return cache;
}

KVCache cache_in_pool(const Program& program, const KVCacheSpec& spec) {
  require(size_t(spec.group) < program.limits.page_pools.size(), "no such cache group");
  const BlockPool& pool = program.limits.page_pools[spec.group];
  KVCache cache = checked_cache(spec.heads, spec.head_size, spec.type, spec.latent);
  cache.data = checked_offset(pool, spec.offset, cache.heads * cache.head_bytes());
  cache.page_stride = pool.stride, cache.window = pool.window;
  return cache;
}

void check_angles(const Program& program, const View& angles, const KVCache& cache, const View& x) {
  check_input(program, angles, angles.width, x, true);
  require(angles.width % 2 == 0 && angles.width <= (cache.latent ? 0 : cache.head_size),
          "the rotary angles do not fit the head size");
}

RowPages row_pages(const StepContext& ctx, const View& view, int group) {
  const RowIndices& rows = ctx.indices(view);
  const PageTable& table = ctx.step.tables[group];
  return {rows.positions.data(), rows.sequences.data(), table.offsets.data(), table.pages.data()};
}

void add_write_cache(Program& program, KVCacheSpec spec, View keys, View values, View angles) {
  const KVCache cache = cache_in_pool(program, spec);
  program.check_view(keys, cache.heads * cache.head_size);
  check_input(program, values, cache.heads * cache.value_size(), keys);
  check_angles(program, angles, cache, keys);
  program.limits.page_pools[spec.group].by_position = true;
  program.add("write cache", [=](const StepContext& ctx) {
    const KVCacheWrite op{cache, row_pages(ctx, keys, spec.group), ctx.rows(keys), ctx.rows(values),
                          ctx.rows(angles)};
    UNPAD_DISPATCH(ctx.isa, write_kv_cache, op, ctx.workspace);
  });
}

// `values` is [head][distance], for the distances from -reach to reach.
RelativeBias copy_relative_bias(Program& program, const Floats& values, int heads) {
  const int64_t width = values.size() / heads;
  require(width % 2 == 1 && width < 1 << 20 && width * heads == int64_t(values.size()),
          "a relative bias has the wrong size");
  RelativeBias bias{nullptr, int(width / 2)};
  std::vector<float> padded;
  for (int head = 0; head < heads; ++head) {
    for (int64_t i = 0; i < bias.stride(); ++i)
      padded.push_back(values(head * width + std::clamp<int64_t>(i - kPageTokens, 0, width - 1)));
  }
  bias.table = program.copy_constant(padded);
  return bias;
}

void add_attend(Program& program, KVCacheSpec spec, float scale, Floats slope_array,
                bool share_pages, View queries, View angles, View out, int64_t shared_offset,
                AttentionKind kind, std::optional<Floats> bias_array,
                std::optional<Floats> sink_array) {
  const bool full = kind == AttentionKind::kFull, cross = kind == AttentionKind::kCross;
  const KVCache cache = cache_in_pool(program, spec);
  const int gqa_ratio = std::max(1, queries.width / (cache.heads * cache.head_size));
  program.check_view(out, gqa_ratio * cache.heads * cache.value_size());
  check_input(program, queries, gqa_ratio * cache.heads * cache.head_size, out);
  check_angles(program, angles, cache, out);
  require(gqa_ratio <= 1 << 16, "too many query heads share a KV head");
  require(!((full || cross) && cache.window), "full attention has no sliding window");
  BlockPool& pool = program.limits.page_pools[spec.group];
  for (const BlockPool& other : program.limits.page_pools)
    require(!cross || &other == &pool || !other.by_length, "a program has one source");
  program.require_scratch(attention_scratch_bytes(cache, gqa_ratio));
  const float* slopes = copy_weight(program, slope_array, gqa_ratio * cache.heads, true);
  const float* sinks =
      sink_array ? copy_weight(program, *sink_array, gqa_ratio * cache.heads) : nullptr;
  uint8_t* shared =
      private_range(program, shared_offset, attention_shared_bytes(cache, program.limits.rows),
                    {queries, angles, out});
  const RelativeBias bias = bias_array
                                ? copy_relative_bias(program, *bias_array, gqa_ratio * cache.heads)
                                : RelativeBias{};
  program.limits.full_attention |= full;
  (cross ? pool.by_length : pool.by_position) = true;
  program.add("attend", [=](const StepContext& ctx) {
    const RowIndices& rows = ctx.indices(out);
    const bool sees_ahead = kind == AttentionKind::kWithinImages && !rows.visible.empty();
    Attention op{cache,
                 row_pages(ctx, out, spec.group),
                 ctx.rows(queries),
                 ctx.rows(out),
                 ctx.rows(angles),
                 scale,
                 slopes,
                 share_pages,
                 shared,
                 full         ? rows.last_positions.data()
                 : cross      ? rows.last_source_positions.data()
                 : sees_ahead ? rows.visible.data()
                              : nullptr,
                 bias,
                 sinks};
    dispatch(ctx.isa, [&]<Isa I>() { choose_kernels<I>(op); });
    UNPAD_DISPATCH(ctx.isa, attend, op, ctx.workspace);
  });
}

int64_t full_attention_bytes(int heads, int head_size, int rows, int sequences) {
  require(heads >= 1 && heads <= 1 << 16 && head_size >= 1 && head_size <= kMaxFullHeadSize,
          "attention's shape is out of range");
  require(rows >= 1 && rows <= 1 << 20 && sequences >= 1 && sequences <= 1 << 20,
          "attention needs queries");
  return full_attention_shared_bytes(heads, head_size, rows, sequences);
}

void add_full_attention(Program& program, int heads, int head_size, float scale, int sequences,
                        int64_t shared_offset, View queries, View keys, View values, View out) {
  const int64_t bytes = full_attention_bytes(heads, head_size, program.limits.rows, sequences);
  program.check_view(out, heads * head_size);
  program.check_view(keys, out.width);
  check_input(program, queries, out.width, out);
  check_input(program, values, out.width, keys);
  require(!keys.per_output, "attention needs every row's key");
  uint8_t* shared = program.arena_range(shared_offset, bytes);
  program.limits.full_attention = true;
  program.limits.sequences = std::min(program.limits.sequences, sequences);
  program.add("attend", [=](const StepContext& ctx) {
    const FullAttention op{ctx.rows(queries),
                           ctx.rows(keys),
                           ctx.rows(values),
                           ctx.rows(out),
                           head_size,
                           scale,
                           ctx.step.sequences(),
                           ctx.step.offsets.data(),
                           ctx.indices(out).sequences.data(),
                           shared};
    dispatch(ctx.isa, [&]<Isa I>() { attend_fully<isa_row(I).quantised>(op, ctx.workspace.pool); });
  });
}

// Checks a recurrent op's input, output and state. Returns a function that gives a step's slots.
auto state_locator(const Program& program, const View& x, const View& out, int64_t offset,
                   int64_t floats) {
  program.check_view(out, out.width);
  check_input(program, x, out.width, out);
  require(!out.per_output, "a recurrent op needs every row");
  uint8_t* data = checked_offset(program.limits.slots, offset, floats * 4);
  return [data, stride = program.limits.slots.stride](const Step& step) {
    return StateSlots{data,
                      stride,
                      step.sequences(),
                      step.offsets.data(),
                      step.source_slots.data(),
                      step.target_slots.data()};
  };
}

struct Operands {
  Rows in[5], out;

  Operands(const StepContext& ctx, const std::vector<View>& inputs, const View& output)
      : out(ctx.rows(output)) {
    for (size_t i = 0; i < inputs.size(); ++i) in[i] = ctx.rows(inputs[i]);
  }
};

// Adds a recurrent op, and its replay if there is a replay buffer. A row of that buffer holds every
// recurrent op's inputs, followed by room for the replay's discarded output.
template <class Kernel>
void add_recurrent(Program& program, const char* name, const std::vector<View>& inputs, View out,
                   Kernel kernel) {
  program.limits.recurrent = true;
  const BlockPool replay_buffer = program.limits.replay_buffer;
  std::vector<View> saved;
  if (replay_buffer.data) {
    const int stride = replay_buffer.stride / 4;
    for (const View& input : inputs) {
      saved.push_back({program.replay_row_bytes_used, input.width, stride});
      program.replay_row_bytes_used += int64_t{input.width} * 4;
    }
    const View discarded{replay_buffer.stride - int64_t{out.width} * 4, out.width, stride};
    require(program.replay_row_bytes_used <= discarded.offset,
            "the replay buffer's rows are too short");
    program.replays.push_back(
        [=](const StepContext& ctx) { kernel(ctx, {ctx, saved, discarded}); });
  }
  program.add(name, [=](const StepContext& ctx) {
    const Operands operands(ctx, inputs, out);
    kernel(ctx, operands);
    uint8_t* to = replay_buffer.data;
    for (int row : ctx.step.replay_rows) {
      for (size_t i = 0; i < saved.size(); ++i)
        std::copy_n(operands.in[i][row], saved[i].width, (float*)(to + saved[i].offset));
      to += replay_buffer.stride;
    }
  });
}

void add_convolution(Program& program, int64_t state, int taps, Floats weight_array,
                     Floats bias_array, bool silu, View x, View out) {
  require(taps >= 1 && taps <= 64, "a convolution has 1 to 64 taps");
  const auto slots = state_locator(program, x, out, state, int64_t{taps - 1} * out.width);
  const float* weight = copy_weight(program, weight_array, int64_t{taps} * out.width);
  const float* bias = copy_weight(program, bias_array, out.width, true);
  add_recurrent(program, "convolution", {x}, out,
                [=](const StepContext& ctx, const Operands& operands) {
                  const Convolution op{slots(ctx.step), operands.in[0], operands.out, taps,
                                       weight,          bias,           silu};
                  UNPAD_DISPATCH(ctx.isa, convolve, op, ctx.workspace.pool);
                });
}

void add_selective_scan(Program& program, int64_t state, Floats rate_array, Floats skip_array,
                        View x, View dt, View b, View c, View out) {
  check_input(program, dt, out.width, out);
  check_input(program, b, b.width, out);
  check_input(program, c, b.width, out);
  const int64_t floats = scan_state_floats(1, out.width, b.width);
  const auto slots = state_locator(program, x, out, state, floats);
  const float *decay_rates = copy_weight(program, rate_array, floats),
              *skip = copy_weight(program, skip_array, out.width);
  const auto kernel = [=](const StepContext& ctx, const Operands& operands) {
    const SelectiveScan op{slots(ctx.step), operands.in[0], operands.in[1], operands.in[2],
                           operands.in[3],  operands.out,   decay_rates,    skip};
    UNPAD_DISPATCH(ctx.isa, selective_scan, op, ctx.workspace.pool);
  };
  add_recurrent(program, "selective scan", {x, dt, b, c}, out, kernel);
}

void add_mamba2_scan(Program& program, int64_t state, int groups, Floats rate_array,
                     Floats skip_array, Floats bias_array, float dt_min, float dt_max, View x,
                     View dt, View b, View c, View out) {
  const int heads = dt.width;
  check_input(program, dt, heads, out);
  check_input(program, b, b.width, out);
  check_input(program, c, b.width, out);
  require(groups >= 1 && out.width % heads == 0 && heads % groups == 0 && b.width % groups == 0,
          "a scan's heads and groups do not fit its values");
  const auto slots = state_locator(program, x, out, state,
                                   scan_state_floats(heads, out.width / heads, b.width / groups));
  const float *decay_rates = copy_weight(program, rate_array, heads),
              *skip = copy_weight(program, skip_array, heads);
  const float* dt_bias = copy_weight(program, bias_array, heads);
  const auto kernel = [=](const StepContext& ctx, const Operands& operands) {
    const Mamba2Scan op{slots(ctx.step), operands.in[0], operands.in[1],
                        operands.in[2],  operands.in[3], operands.out,
                        groups,          decay_rates,    skip,
                        dt_bias,         dt_min,         dt_max};
    UNPAD_DISPATCH(ctx.isa, mamba2_scan, op, ctx.workspace.pool);
  };
  add_recurrent(program, "mamba2 scan", {x, dt, b, c}, out, kernel);
}

void add_gated_delta_rule(Program& program, int64_t state, int key_size, bool tiled,
                          Floats rate_array, Floats bias_array, View q, View k, View v, View a,
                          View b, View out) {
  const int heads = a.width;
  check_input(program, a, heads, out);
  check_input(program, b, heads, out);
  check_input(program, k, k.width, out);
  check_input(program, q, k.width, out);
  require(key_size >= 1 && k.width % key_size == 0 && heads % (k.width / key_size) == 0 &&
              out.width % heads == 0,
          "a scan's heads do not fit its values");
  const auto slots =
      state_locator(program, v, out, state, scan_state_floats(heads, out.width / heads, key_size));
  const float *decay_rates = copy_weight(program, rate_array, heads),
              *dt_bias = copy_weight(program, bias_array, heads);
  const auto kernel = [=](const StepContext& ctx, const Operands& operands) {
    const GatedDeltaRule op{slots(ctx.step), operands.in[0], operands.in[1], operands.in[2],
                            operands.in[3],  operands.in[4], operands.out,   key_size,
                            tiled,           decay_rates,    dt_bias};
    UNPAD_DISPATCH(ctx.isa, gated_delta_rule, op, ctx.workspace.pool);
  };
  add_recurrent(program, "gated delta rule", {q, k, v, a, b}, out, kernel);
}

}  // namespace

void bind_sequence_instructions(nb::module_& module, nb::class_<Program>& program) {
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  module.attr("CHANNEL_GROUP") = kChannelGroup;
  nb::enum_<KVCacheType>(module, "KVCacheType")
      .value("float32", KVCacheType::kFloat32)
      .value("float16", KVCacheType::kFloat16)
      .value("bfloat16", KVCacheType::kBfloat16)
      .value("int16", KVCacheType::kInt16)
      .value("q8_0", KVCacheType::kQ8_0);
  nb::enum_<AttentionKind>(module, "AttentionKind")
      .value("causal", AttentionKind::kCausal)
      .value("within_images", AttentionKind::kWithinImages)
      .value("full", AttentionKind::kFull)
      .value("cross", AttentionKind::kCross);
  nb::class_<KVCacheSpec>(module, "KVCache")
      .def(nb::init<int, int64_t, int, int, KVCacheType, int>());

  module.def("cache_page_bytes", [](int heads, int head_size, KVCacheType type, int latent) {
    return heads * checked_cache(heads, head_size, type, latent).head_bytes();
  });
  module.attr("MAX_FULL_HEAD_SIZE") = kMaxFullHeadSize;
  module.def("full_attention_bytes", &full_attention_bytes);
  // Returns (bytes of the shared buffer, bytes of scratch per thread).
  module.def("attention_sizes", [](int head_size, int gqa_ratio, int rows, int latent) {
    require(gqa_ratio >= 1 && rows >= 1 && rows <= 1 << 20, "attention needs queries");
    const KVCache cache = checked_cache(1, head_size, KVCacheType::kFloat16, latent);
    return nb::make_tuple(attention_shared_bytes(cache, rows),
                          attention_scratch_bytes(cache, gqa_ratio));
  });

  program
      .def(
          "add_page_pool",
          [](Program& self, Memory& memory, int64_t page_bytes, int pages, int window) {
            self.limits.page_pools.push_back(checked_pool(memory, page_bytes, pages, window));
          },
          nb::keep_alive<1, 2>())
      .def(
          "set_slot_pool",
          [](Program& self, Memory& memory, int64_t slot_bytes, int slots) {
            require(!self.limits.slots.data, "a program has one pool of slots");
            self.limits.slots = checked_pool(memory, slot_bytes, slots, 0);
          },
          nb::keep_alive<1, 2>())
      .def(
          "set_replay_buffer",
          [](Program& self, Memory& memory, int64_t row_bytes, int rows) {
            require(!self.limits.replay_buffer.data && row_bytes <= INT32_MAX,
                    "a program has one replay buffer, with rows of under 2 GiB");
            self.limits.replay_buffer = checked_pool(memory, row_bytes, rows, 0);
          },
          nb::keep_alive<1, 2>())
      .def("add_write_cache", &add_write_cache)
      .def("add_attend", &add_attend, "cache"_a, "scale"_a, "slopes"_a, "share_pages"_a,
           "queries"_a, "angles"_a, "out"_a, "shared"_a, "kind"_a, "bias"_a = nb::none(),
           "sinks"_a = nb::none())
      .def("add_full_attention", &add_full_attention)
      .def("add_convolution", &add_convolution)
      .def("add_selective_scan", &add_selective_scan)
      .def("add_mamba2_scan", &add_mamba2_scan)
      .def("add_gated_delta_rule", &add_gated_delta_rule);
}

}  // namespace unpad
