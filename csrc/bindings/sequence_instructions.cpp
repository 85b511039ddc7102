// Instructions that keep state from one step to the next: attention, convolution and scans.
#include "bindings/instructions.h"
#include "kernels/attention.h"
#include "kernels/gated_delta_rule.h"
#include "kernels/recurrent.h"

namespace unpad {
namespace {

struct CacheSettings {
  int group;
  int64_t offset;  // within a page
  int heads, head_size;
  CacheType type;
};

Pool pool_in(Memory& memory, int64_t stride, int count, int window) {
  require(
      stride > 0 && stride % 64 == 0 && count > 0 && window >= 0 && stride <= memory.size() / count,
      "a pool does not fit its memory");
  return {memory.data(), stride, count, window};
}

uint8_t* part_of(const Pool& pool, int64_t offset, int64_t bytes) {
  require(pool.data && offset >= 0 && offset % 64 == 0 && offset <= pool.stride - bytes,
          "state lies outside its page or slot");
  return pool.data + offset;
}

Cache shaped_cache(int heads, int head_size, CacheType type) {
  require(heads >= 1 && heads <= 1 << 16 && head_size >= 1 && head_size <= kMaxHeadSize,
          "a cache's shape is out of range");
  return {nullptr, 0, heads, head_size, 0, type};
}

Cache placed_cache(const Program& program, const CacheSettings& settings) {
  require(size_t(settings.group) < program.limits.page_pools.size(), "no such cache group");
  const Pool& pool = program.limits.page_pools[settings.group];
  Cache cache = shaped_cache(settings.heads, settings.head_size, settings.type);
  cache.data = part_of(pool, settings.offset, cache.heads * cache.head_bytes());
  cache.page_stride = pool.stride, cache.window = pool.window;
  return cache;
}

void check_angles(const Program& program, const View& angles, const Cache& cache, const View& x) {
  check_beside(program, angles, angles.width, x, true);
  require(angles.width % 2 == 0 && angles.width <= cache.head_size, "angles do not fit the head");
}

Places places(const Frame& frame, const View& view, int group) {
  const RowIndices& rows = frame.indices(view);
  const PageTable& table = frame.step.tables[group];
  return {rows.positions.data(), rows.sequences.data(), table.offsets.data(), table.pages.data()};
}

void add_write_cache(Program& program, CacheSettings settings, View keys, View values,
                     View angles) {
  const Cache cache = placed_cache(program, settings);
  program.check(keys, cache.heads * cache.head_size);
  check_beside(program, values, keys.width, keys);
  check_angles(program, angles, cache, keys);
  program.add("write cache", [=](const Frame& frame) {
    const CacheWrite op{cache, places(frame, keys, settings.group), frame.rows(keys),
                        frame.rows(values), frame.rows(angles)};
    UNPAD_DISPATCH(frame.isa, write_cache, op, frame.workspace);
  });
}

void add_attend(Program& program, CacheSettings settings, float scale, Floats slope_array,
                bool share_pages, View queries, View angles, View out, int64_t shared_offset) {
  const Cache cache = placed_cache(program, settings);
  const int group = std::max(1, out.width / (cache.heads * cache.head_size));
  program.check(out, group * cache.heads * cache.head_size);
  check_beside(program, queries, out.width, out);
  check_angles(program, angles, cache, out);
  require(group <= 1 << 16, "too many query heads share a head of keys");
  program.need_scratch(attention_scratch_bytes(cache, group));
  const float* slopes = keep(program, slope_array, group * cache.heads, true);
  uint8_t* shared =
      own_range(program, shared_offset, attention_shared_bytes(cache, program.limits.rows),
                {queries, angles, out});
  program.add("attend", [=](const Frame& frame) {
    const Attention op{cache,
                       places(frame, out, settings.group),
                       frame.rows(queries),
                       frame.rows(out),
                       frame.rows(angles),
                       scale,
                       slopes,
                       share_pages,
                       shared};
    UNPAD_DISPATCH(frame.isa, attend, op, frame.workspace);
  });
}

// Checks a recurrent op's input, output and state. Returns how to find its slots in a step.
auto recurrent_slots(const Program& program, const View& x, const View& out, int64_t offset,
                     int64_t floats) {
  program.check(out, out.width);
  check_beside(program, x, out.width, out);
  require(!out.outputs, "a recurrent op needs every row");
  uint8_t* data = part_of(program.limits.slots, offset, floats * 4);
  return [data, stride = program.limits.slots.stride](const Step& step) {
    return Slots{data,
                 stride,
                 step.sequences(),
                 step.offsets.data(),
                 step.source_slots.data(),
                 step.target_slots.data()};
  };
}

struct Operands {
  Rows in[5], out;

  Operands(const Frame& frame, const std::vector<View>& inputs, const View& output)
      : out(frame.rows(output)) {
    for (size_t i = 0; i < inputs.size(); ++i) in[i] = frame.rows(inputs[i]);
  }
};

// A row of the ring holds every recurrent op's inputs, then room for an output that nobody reads.
template <class Kernel>
void add_recurrent(Program& program, const char* name, const std::vector<View>& inputs, View out,
                   Kernel kernel) {
  const Pool ring = program.limits.ring;
  std::vector<View> kept;
  if (ring.data) {
    const int stride = ring.stride / 4;
    for (const View& input : inputs) {
      kept.push_back({program.ring_bytes_taken, input.width, stride});
      program.ring_bytes_taken += int64_t{input.width} * 4;
    }
    const View unread{ring.stride - int64_t{out.width} * 4, out.width, stride};
    require(program.ring_bytes_taken <= unread.offset, "the ring's rows are too short");
    program.replays.push_back([=](const Frame& frame) { kernel(frame, {frame, kept, unread}); });
  }
  program.add(name, [=](const Frame& frame) {
    const Operands at(frame, inputs, out);
    kernel(frame, at);
    uint8_t* to = ring.data;
    for (int row : frame.step.replay_rows) {
      for (size_t i = 0; i < kept.size(); ++i)
        std::copy_n(at.in[i][row], kept[i].width, (float*)(to + kept[i].offset));
      to += ring.stride;
    }
  });
}

void add_convolution(Program& program, int64_t state, int taps, Floats weight_array,
                     Floats bias_array, View x, View out) {
  require(taps >= 1 && taps <= 64, "a convolution has 1 to 64 taps");
  const auto slots = recurrent_slots(program, x, out, state, int64_t{taps - 1} * out.width);
  const float* weight = keep(program, weight_array, int64_t{taps} * out.width);
  const float* bias = keep(program, bias_array, out.width, true);
  add_recurrent(program, "convolution", {x}, out, [=](const Frame& frame, const Operands& at) {
    const Convolution op{slots(frame.step), at.in[0], at.out, taps, weight, bias};
    UNPAD_DISPATCH(frame.isa, convolve, op, frame.workspace.pool);
  });
}

void add_selective_scan(Program& program, int64_t state, Floats rate_array, Floats skip_array,
                        View x, View dt, View b, View c, View out) {
  check_beside(program, dt, out.width, out);
  check_beside(program, b, b.width, out);
  check_beside(program, c, b.width, out);
  const int64_t floats = scan_state_floats(1, out.width, b.width);
  const auto slots = recurrent_slots(program, x, out, state, floats);
  const float *rates = keep(program, rate_array, floats),
              *skip = keep(program, skip_array, out.width);
  const auto kernel = [=](const Frame& frame, const Operands& at) {
    const SelectiveScan op{slots(frame.step), at.in[0], at.in[1], at.in[2],
                           at.in[3],          at.out,   rates,    skip};
    UNPAD_DISPATCH(frame.isa, selective_scan, op, frame.workspace.pool);
  };
  add_recurrent(program, "selective scan", {x, dt, b, c}, out, kernel);
}

void add_mamba2_scan(Program& program, int64_t state, int groups, Floats rate_array,
                     Floats skip_array, Floats bias_array, float dt_low, float dt_high, View x,
                     View dt, View b, View c, View out) {
  const int heads = dt.width;
  check_beside(program, dt, heads, out);
  check_beside(program, b, b.width, out);
  check_beside(program, c, b.width, out);
  require(groups >= 1 && out.width % heads == 0 && heads % groups == 0 && b.width % groups == 0,
          "a scan's heads and groups do not fit its values");
  const auto slots = recurrent_slots(program, x, out, state,
                                     scan_state_floats(heads, out.width / heads, b.width / groups));
  const float *rates = keep(program, rate_array, heads), *skip = keep(program, skip_array, heads);
  const float* dt_bias = keep(program, bias_array, heads);
  const auto kernel = [=](const Frame& frame, const Operands& at) {
    const Mamba2Scan op{
        slots(frame.step), at.in[0], at.in[1], at.in[2], at.in[3], at.out, groups, rates, skip,
        dt_bias,           dt_low,   dt_high};
    UNPAD_DISPATCH(frame.isa, mamba2_scan, op, frame.workspace.pool);
  };
  add_recurrent(program, "head scan", {x, dt, b, c}, out, kernel);
}

void add_gated_delta_rule(Program& program, int64_t state, int key_size, bool tiled,
                          Floats rate_array, Floats bias_array, View q, View k, View v, View a,
                          View b, View out) {
  const int heads = a.width;
  check_beside(program, a, heads, out);
  check_beside(program, b, heads, out);
  check_beside(program, k, k.width, out);
  check_beside(program, q, k.width, out);
  require(key_size >= 1 && k.width % key_size == 0 && heads % (k.width / key_size) == 0 &&
              out.width % heads == 0,
          "a scan's heads do not fit its values");
  const auto slots = recurrent_slots(program, v, out, state,
                                     scan_state_floats(heads, out.width / heads, key_size));
  const float *rates = keep(program, rate_array, heads),
              *dt_bias = keep(program, bias_array, heads);
  const auto kernel = [=](const Frame& frame, const Operands& at) {
    const GatedDeltaRule op{
        slots(frame.step), at.in[0], at.in[1], at.in[2], at.in[3], at.in[4], at.out,
        key_size,          tiled,    rates,    dt_bias};
    UNPAD_DISPATCH(frame.isa, gated_delta_rule, op, frame.workspace.pool);
  };
  add_recurrent(program, "delta scan", {q, k, v, a, b}, out, kernel);
}

}  // namespace

void bind_sequence_instructions(nb::module_& module, nb::class_<Program>& program) {
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  module.attr("CHANNEL_GROUP") = kChannelGroup;
  nb::enum_<CacheType>(module, "CacheType")
      .value("float32", CacheType::kFloat32)
      .value("float16", CacheType::kFloat16)
      .value("q8_0", CacheType::kQ8_0);
  nb::class_<CacheSettings>(module, "KVCache").def(nb::init<int, int64_t, int, int, CacheType>());

  module.def("cache_page_bytes", [](int heads, int head_size, CacheType type) {
    return heads * shaped_cache(heads, head_size, type).head_bytes();
  });
  // The bytes of the buffer that threads share, and of each thread's scratch.
  module.def("attention_sizes", [](int head_size, int group, int rows) {
    require(group >= 1 && rows >= 1 && rows <= 1 << 20, "attention needs queries");
    const Cache cache = shaped_cache(1, head_size, CacheType::kFloat16);
    return nb::make_tuple(attention_shared_bytes(cache, rows),
                          attention_scratch_bytes(cache, group));
  });

  program
      .def(
          "add_page_pool",
          [](Program& self, Memory& memory, int64_t page_bytes, int pages, int window) {
            self.limits.page_pools.push_back(pool_in(memory, page_bytes, pages, window));
          },
          nb::keep_alive<1, 2>())
      .def(
          "set_slot_pool",
          [](Program& self, Memory& memory, int64_t slot_bytes, int slots) {
            require(!self.limits.slots.data, "a program has one pool of slots");
            self.limits.slots = pool_in(memory, slot_bytes, slots, 0);
          },
          nb::keep_alive<1, 2>())
      .def(
          "set_replay_buffer",
          [](Program& self, Memory& memory, int64_t row_bytes, int rows) {
            require(!self.limits.ring.data && row_bytes <= INT32_MAX,
                    "a program has one ring, with rows of under 2 GiB");
            self.limits.ring = pool_in(memory, row_bytes, rows, 0);
          },
          nb::keep_alive<1, 2>())
      .def("add_write_cache", &add_write_cache)
      .def("add_attend", &add_attend)
      .def("add_convolution", &add_convolution)
      .def("add_selective_scan", &add_selective_scan)
      .def("add_mamba2_scan", &add_mamba2_scan)
      .def("add_gated_delta_rule", &add_gated_delta_rule);
}

}  // namespace unpad
