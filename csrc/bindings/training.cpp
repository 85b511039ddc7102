// Bindings of the training kernels. Each takes a dictionary of named float32 matrices and runs
// forward. Given a second dictionary, of gradients under the same names, it runs backward.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <sys/mman.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "kernels/train_ops.h"
#include "runtime/check.h"

namespace unpad {
namespace {

using namespace nb::literals;
using namespace train;
using Gradients = std::optional<nb::dict>;

constexpr int64_t kMaxSize = int64_t{1} << 24;  // for sizes other than tokens, so no overflow

struct TrainContext {
  TrainContext(const std::string& isa_name, int threads)
      : isa(parse_isa(isa_name)), pool(threads) {}
  const Isa isa;
  const OmpPool pool;
};

// Looks up and validates one call's matrices, and keeps them alive even if the dictionaries change.
class Arguments {
 public:
  Arguments(nb::dict values, Gradients grads) : values_(values), grads_(grads) {}

  // Backward writes an input's gradient if and only if the input is given.
  void input(const char* name, int64_t rows, int64_t columns, Matrix& value, Matrix& grad,
             bool required = true) {
    value = constant(name, rows, columns, required);
    if (grads_ && value) grad = get_matrix<float>(*grads_, name, rows, columns, true);
  }

  // Forward writes the output; backward reads its gradient.
  void output(const char* name, int64_t rows, int64_t columns, Matrix& value, Matrix& grad,
              bool required = true) {
    if (grads_)
      grad = get_matrix<const float>(*grads_, name, rows, columns, required);
    else
      value = get_matrix<float>(values_, name, rows, columns, required);
  }

  // Forward writes this matrix, and backward reads it.
  Matrix saved(const char* name, int64_t rows, int64_t columns) {
    return grads_ ? constant(name, rows, columns, true)
                  : get_matrix<float>(values_, name, rows, columns, true);
  }

  Matrix constant(const char* name, int64_t rows, int64_t columns, bool required) {
    return get_matrix<const float>(values_, name, rows, columns, required);
  }

  bool has(const char* name) const {
    return values_.contains(name) || (grads_ && grads_->contains(name));
  }

 private:
  template <class Element>
  Matrix get_matrix(nb::dict from, const char* name, int64_t rows, int64_t columns, bool required) {
    if (!required && !from.contains(name)) return {};
    nb::ndarray<Element, nb::ndim<2>, nb::device::cpu> array;
    if (!from.contains(name) || !nb::try_cast(nb::object(from[name]), array, false) ||
        !array.is_valid() || int64_t(array.shape(0)) != rows ||
        int64_t(array.shape(1)) != columns || (rows && columns > 1 && array.stride(1) != 1) ||
        uintptr_t(array.data()) % sizeof(float))
      throw std::invalid_argument(std::string(name) + " must be a float32 matrix of " +
                                  std::to_string(rows) + " rows of " + std::to_string(columns) +
                                  " adjacent elements");
    keep_alive_.emplace_back(array);
    // An empty array may have a null pointer, which kernels would take for an absent argument.
    return {array.data() ? const_cast<float*>(array.data()) : &placeholder_, array.stride(0)};
  }

  const nb::dict values_;
  const Gradients grads_;
  std::vector<nb::ndarray<>> keep_alive_;
  float placeholder_ = 0;
};

void require_sizes(std::initializer_list<int64_t> sizes) {
  for (int64_t size : sizes) require(size > 0 && size <= kMaxSize, "a size is out of range");
}

using Parents = std::optional<Array<const int32_t>>;

// From copies, so that no other thread can change the values once they are checked.
Forest checked_forest(Array<const int32_t> offsets, const Parents& parents, int64_t tokens) {
  const auto copy = [](const Array<const int32_t>& given) {
    return std::vector<int64_t>(given.data(), given.data() + given.size());
  };
  const Forest packed = packed_sequences(copy(offsets), tokens);
  return parents ? with_parents(packed, copy(*parents)) : packed;
}

// Reads a scan's initial and final states, of `size` floats for each sequence.
template <class Tensors>
void read_states(Arguments& arguments, Tensors& in, Tensors& grads, const Forest& forest,
                 const Parents& parents, int64_t size) {
  require(!parents || !(arguments.has("initial") || arguments.has("final")),
          "parents cannot be combined with states");
  const int64_t sequences = forest.segments.size();
  arguments.input("initial", sequences, size, in.initial, grads.initial, false);
  arguments.output("final", sequences, size, in.final, grads.final, false);
}

void run_conv(const TrainContext& ctx, nb::dict values, Gradients gradients,
              Array<const int32_t> offsets, int64_t tokens, int64_t channels, int64_t taps,
              bool silu, const Parents& parents) {
  require_sizes({channels, taps});
  const Forest forest = checked_forest(offsets, parents, tokens);
  Arguments arguments(values, gradients);
  ConvTensors in, grads;
  arguments.input("x", tokens, channels, in.x, grads.x);
  arguments.input("weight", channels, taps, in.weight, grads.weight);
  arguments.input("bias", 1, channels, in.bias, grads.bias, false);
  arguments.output("y", tokens, channels, in.y, grads.y);
  const ConvShape shape{channels, taps, silu};
  nb::gil_scoped_release release;
  UNPAD_DISPATCH(ctx.isa, causal_conv, shape, forest, in, gradients ? &grads : nullptr, ctx.pool);
}

// Reads the tensors common to both Mamba scans. dt has `dt_width` columns; b and c have `groups`
// groups.
void read_scan(Arguments& arguments, ScanTensors& in, ScanTensors& grads, const Forest& forest,
               const Parents& parents, int64_t channels, int64_t dt_width, int64_t groups,
               int64_t state) {
  require_sizes({channels, state, groups * state});
  const int64_t tokens = forest.tokens;
  arguments.input("x", tokens, channels, in.x, grads.x);
  arguments.input("dt", tokens, dt_width, in.dt, grads.dt);
  arguments.input("b", tokens, groups * state, in.b, grads.b);
  arguments.input("c", tokens, groups * state, in.c, grads.c);
  arguments.input("skip", 1, dt_width, in.skip, grads.skip, false);
  arguments.input("dt_bias", 1, dt_width, in.dt_bias, grads.dt_bias, false);
  arguments.output("y", tokens, channels, in.y, grads.y);
  read_states(arguments, in, grads, forest, parents, channels * state);
}

void run_selective_scan(const TrainContext& ctx, nb::dict values, Gradients gradients,
                        Array<const int32_t> offsets, int64_t tokens, int64_t channels,
                        int64_t state, bool softplus, const Parents& parents) {
  const Forest forest = checked_forest(offsets, parents, tokens);
  Arguments arguments(values, gradients);
  ScanTensors in, grads;
  read_scan(arguments, in, grads, forest, parents, channels, channels, 1, state);
  arguments.input("a", channels, state, in.a, grads.a);
  arguments.input("gate", tokens, channels, in.gate, grads.gate, false);
  const SelectiveScanShape shape{channels, state, softplus};
  nb::gil_scoped_release release;
  UNPAD_DISPATCH(ctx.isa, selective_scan, shape, forest, in, gradients ? &grads : nullptr,
                 ctx.pool);
}

void run_mamba2_scan(const TrainContext& ctx, nb::dict values, Gradients gradients,
                     Array<const int32_t> offsets, int64_t tokens, int64_t heads, int64_t head_size,
                     int64_t groups, int64_t state, bool softplus, float dt_min, float dt_max,
                     const Parents& parents) {
  require_sizes({heads, head_size, groups, state});
  require(heads % groups == 0, "groups must divide the heads");
  const Forest forest = checked_forest(offsets, parents, tokens);
  Arguments arguments(values, gradients);
  ScanTensors in, grads;
  read_scan(arguments, in, grads, forest, parents, heads * head_size, heads, groups, state);
  arguments.input("a", 1, heads, in.a, grads.a);
  const Mamba2ScanShape shape{heads, head_size, groups, state, softplus, dt_min, dt_max};
  nb::gil_scoped_release release;
  UNPAD_DISPATCH(ctx.isa, mamba2_scan, shape, forest, in, gradients ? &grads : nullptr, ctx.pool);
}

void run_gated_delta_rule(const TrainContext& ctx, nb::dict values, Gradients gradients,
                          Array<const int32_t> offsets, int64_t tokens, int64_t heads,
                          int64_t key_heads, int64_t key_size, int64_t value_size, bool tiled,
                          const Parents& parents) {
  require_sizes({heads, key_heads, key_size, value_size});
  require_sizes({heads * key_size, heads * value_size, key_size * value_size});
  require(heads % key_heads == 0, "the key heads must divide the value heads");
  const Forest forest = checked_forest(offsets, parents, tokens);
  Arguments arguments(values, gradients);
  GatedDeltaRuleTensors in, grads;
  arguments.input("q", tokens, key_heads * key_size, in.q, grads.q);
  arguments.input("k", tokens, key_heads * key_size, in.k, grads.k);
  arguments.input("v", tokens, heads * value_size, in.v, grads.v);
  arguments.input("dt", tokens, heads, in.dt, grads.dt);
  arguments.input("a", 1, heads, in.a, grads.a);
  arguments.input("beta", tokens, heads, in.beta, grads.beta);
  arguments.input("dt_bias", 1, heads, in.dt_bias, grads.dt_bias, false);
  arguments.output("y", tokens, heads * value_size, in.y, grads.y);
  read_states(arguments, in, grads, forest, parents, heads * key_size * value_size);
  const GatedDeltaRuleShape shape{heads, key_heads, key_size, value_size, tiled};
  nb::gil_scoped_release release;
  UNPAD_DISPATCH(ctx.isa, gated_delta_rule, shape, forest, in, gradients ? &grads : nullptr,
                 ctx.pool);
}

void run_norm(const TrainContext& ctx, nb::dict values, Gradients gradients, int64_t tokens,
              int64_t channels, int64_t group, float eps) {
  require_sizes({channels, group});
  require(channels % group == 0, "group must divide the channels");
  Arguments arguments(values, gradients);
  NormTensors in, grads;
  arguments.input("x", tokens, channels, in.x, grads.x);
  arguments.input("gate", tokens, channels, in.gate, grads.gate);
  arguments.input("weight", 1, channels, in.weight, grads.weight);
  arguments.output("y", tokens, channels, in.y, grads.y);
  const NormShape shape{tokens, channels, group, eps};
  nb::gil_scoped_release release;
  UNPAD_DISPATCH(ctx.isa, gated_norm, shape, in, gradients ? &grads : nullptr, ctx.pool);
}

void run_attention(const TrainContext& ctx, nb::dict values, Gradients gradients,
                   Array<const int32_t> offsets, int64_t tokens, int64_t heads, int64_t kv_heads,
                   int64_t head_size, int64_t window, float scale, float dropout, uint32_t seed,
                   const Parents& parents) {
  require_sizes({heads, kv_heads, head_size});
  require_sizes({heads * head_size});
  require(heads % kv_heads == 0, "the KV heads must divide the query heads");
  require(window >= 0 && dropout >= 0 && dropout < 1, "window or dropout is out of range");
  const Forest forest = checked_forest(offsets, parents, tokens);
  Arguments arguments(values, gradients);
  AttentionTensors in, grads;
  arguments.input("q", tokens, heads * head_size, in.q, grads.q);
  arguments.input("k", tokens, kv_heads * head_size, in.k, grads.k);
  arguments.input("v", tokens, kv_heads * head_size, in.v, grads.v);
  arguments.output("y", tokens, heads * head_size, in.y, grads.y);
  in.y = arguments.saved("y", tokens, heads * head_size);
  in.logsumexps = arguments.saved("log_sums", tokens, heads);
  in.slopes = arguments.constant("slopes", 1, heads, false);
  const AttentionShape shape{heads, kv_heads, head_size, std::min(window, tokens),
                             scale, dropout,  seed};
  nb::gil_scoped_release release;
  UNPAD_DISPATCH(ctx.isa, attention, shape, forest, in, gradients ? &grads : nullptr, ctx.pool);
}

// Page faults on new memory in 4 KiB pages cost more than most of these kernels.
void prefer_huge_pages([[maybe_unused]] Array<uint8_t> bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t address = intptr_t(bytes.data()), begin = round_up(address, kHugePage);
  const int64_t end = (address + bytes.size()) / kHugePage * kHugePage;
  if (begin < end) madvise((void*)begin, end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

void bind_training(nb::module_& module) {
  nb::module_ training = module.def_submodule("training");
  training.def("prefer_huge_pages", &prefer_huge_pages, "bytes"_a.noconvert());
  nb::class_<TrainContext>(training, "Kernels")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def("causal_conv", &run_conv, "values"_a, "grads"_a.none(), "offsets"_a, "tokens"_a,
           "channels"_a, "taps"_a, "silu"_a, "parents"_a = nb::none())
      .def("selective_scan", &run_selective_scan, "values"_a, "grads"_a.none(), "offsets"_a,
           "tokens"_a, "channels"_a, "state"_a, "softplus"_a, "parents"_a = nb::none())
      .def("mamba2_scan", &run_mamba2_scan, "values"_a, "grads"_a.none(), "offsets"_a, "tokens"_a,
           "heads"_a, "head_size"_a, "groups"_a, "state"_a, "softplus"_a, "dt_min"_a, "dt_max"_a,
           "parents"_a = nb::none())
      .def("gated_delta_rule", &run_gated_delta_rule, "values"_a, "grads"_a.none(), "offsets"_a,
           "tokens"_a, "heads"_a, "key_heads"_a, "key_size"_a, "value_size"_a, "tiled"_a,
           "parents"_a = nb::none())
      .def("gated_norm", &run_norm, "values"_a, "grads"_a.none(), "tokens"_a, "channels"_a,
           "group"_a, "eps"_a)
      .def("attention", &run_attention, "values"_a, "grads"_a.none(), "offsets"_a, "tokens"_a,
           "heads"_a, "kv_heads"_a, "head_size"_a, "window"_a, "scale"_a, "dropout"_a, "seed"_a,
           "parents"_a = nb::none());
}

}  // namespace unpad
