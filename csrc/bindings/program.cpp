// Program.run: copies and validates a step's batch and SampleParams. It returns a tuple of
// SampleOutput's fields for each SampleParams, and the named outputs; or None if interrupted.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <deque>

#include "bindings/instructions.h"

namespace unpad {

using namespace nb::literals;

namespace {

// Arrays are copied because another thread could modify them after validation.
template <class T = int32_t>
std::vector<T> copy_array(nb::handle array) {
  Array<const T> values;
  require(nb::try_cast(array, values, false), "an array is not flat, or has the wrong type");
  return {values.data(), values.data() + values.size()};
}

template <class T>
using Table = nb::ndarray<const T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

std::vector<float> copy_input(nb::handle batch, const NamedValue& input, size_t rows) {
  Table<float> values;
  require(nb::try_cast(batch.attr("inputs").attr("get")(input.name), values) &&
              values.shape(0) == rows && values.shape(1) == size_t(input.width),
          "a named input is missing, or has the wrong shape or type");
  return {values.data(), values.data() + values.size()};
}

void read_images(nb::handle batch, Step& step) {
  if (const nb::object rotary = batch.attr("rotary"); !rotary.is_none()) {
    Table<int32_t> values;
    require(nb::try_cast(rotary, values) && values.shape(1) == 3,
            "each row needs three rotary positions");
    step.all.rotary.assign(values.data(), values.data() + values.size());
  }
  const nb::object images = batch.attr("images");
  if (images.is_none()) return;
  step.image_rows = copy_array(images.attr("rows"));
  if (const nb::object visible = images.attr("visible"); !visible.is_none())
    step.image_visible = copy_array(visible);
  Table<float> features;
  require(nb::try_cast(images.attr("features"), features), "the image features are not a matrix");
  step.image_features.assign(features.data(), features.data() + features.size());
  step.feature_width = features.shape(1);
}

Step read_step(const Program& program, nb::handle batch, nb::handle state) {
  Step step;
  step.all.tokens = copy_array(batch.attr("tokens"));
  step.all.positions = copy_array(batch.attr("positions"));
  step.offsets = copy_array(batch.attr("offsets"));
  step.output_rows = copy_array(batch.attr("output_rows"));
  if (const nb::object adapters = batch.attr("adapters"); !adapters.is_none())
    step.adapters = copy_array(adapters);
  for (nb::handle table : state.attr("tables"))
    step.tables.push_back({copy_array(table.attr("pages")), copy_array(table.attr("offsets")),
                           copy_array(table.attr("copies")), copy_array(table.attr("lengths"))});
  step.source_slots = copy_array(state.attr("source_slots"));
  step.target_slots = copy_array(state.attr("target_slots"));
  step.replay_rows = copy_array(state.attr("replay_rows"));
  for (const NamedValue& input : program.inputs)
    step.named_inputs.push_back(copy_input(batch, input, step.all.tokens.size()));
  read_images(batch, step);
  return step;
}

template <class T>
nb::object to_numpy(std::vector<T>&& values, auto... shape) {
  auto* owned = new std::vector<T>(std::move(values));
  nb::capsule owner(owned, [](void* held) noexcept { delete static_cast<std::vector<T>*>(held); });
  return nb::cast(nb::ndarray<nb::numpy, T>(owned->data(), {size_t(shape)...}, owner));
}

struct TopKBuffers {
  Indices ids;
  std::vector<float> scores, keys, logprobs;

  TopK reserve(int k) {
    ids.resize(k), scores.resize(k), keys.resize(k), logprobs.resize(k);
    return {k, 0, ids.data(), scores.data(), keys.data(), logprobs.data()};
  }

  nb::object to_python(const TopK& top) {
    if (!top.k) return nb::none();
    return nb::make_tuple(to_numpy(std::move(ids), top.size), to_numpy(std::move(scores), top.size),
                          to_numpy(std::move(keys), top.size));
  }
};

// Owns the arrays that one SampleParams points to.
struct SampleBuffers {
  Indices repeated, biased, allowed;
  std::vector<float> biases, logits;
  std::vector<double> draws;
  TopKBuffers top_logprobs, candidates;

  SampleParams read(nb::handle from, int vocabulary) {
    const auto read_int = [&](const char* name, int fallback) {
      const nb::object value = from.attr(name);
      if (value.is_none()) return fallback;
      int number = 0;
      require(nb::try_cast(value, number) && number >= 0,
              "an integer sampling parameter is out of range");
      return number;
    };
    const auto read_float = [&](const char* name, double low, double high) {
      double number = 0;
      require(nb::try_cast(from.attr(name), number) && number >= low && number <= high,
              "a float sampling parameter is out of range");
      return number;
    };
    const auto read_ids = [&](const char* name, Indices& storage) {
      if (const nb::object value = from.attr(name); !value.is_none()) storage = copy_array(value);
      for (int id : storage) require(id >= 0 && id < vocabulary, "an id is outside the vocabulary");
      return std::span<const int32_t>(storage);
    };

    SampleParams params;
    if (from.attr("keep_logits").is(Py_True))
      logits.resize(vocabulary), params.logits_out = logits.data();
    const int logprobs = read_int("logprobs", -1);
    params.wants_logprob = logprobs >= 0;
    params.top_logprobs = top_logprobs.reserve(std::clamp(logprobs, 0, vocabulary));
    params.target = read_int("target", -1);
    require(params.target < vocabulary, "a target is outside the vocabulary");
    params.normalise = from.attr("normalise").is(Py_True);
    params.repeated = read_ids("repeated", repeated);
    params.repetition_penalty = read_float("repetition_penalty", 1e-30, 1e30);
    params.biased = read_ids("biased", biased);
    if (!biased.empty()) biases = copy_array<float>(from.attr("biases"));
    require(biases.size() == biased.size(), "each biased id needs a bias");
    for (float bias : biases) require(bias < INFINITY, "a bias is NaN or +inf");
    params.biases = biases.data();
    params.allowed = read_ids("allowed", allowed);
    params.restricted = !from.attr("allowed").is_none();
    params.timestamps_from = read_int("timestamps_from", 0);
    require(params.timestamps_from < vocabulary, "the timestamps are outside the vocabulary");
    params.renormalise = from.attr("renormalise").is(Py_True);
    params.temperature = read_float("temperature", 0, 1e30);
    require(params.temperature == 0 || params.temperature >= 1e-30f,
            "the temperature is too small");
    params.top_k = read_int("top_k", 0);
    params.top_p = read_float("top_p", 0, 1);
    params.min_p = read_float("min_p", 0, 1);
    params.keep_at_least = read_int("keep_at_least", 1);
    params.draw = read_float("draw", 0, 1);
    params.candidates = candidates.reserve(std::min(read_int("candidates", 0), vocabulary));
    if (const nb::object value = from.attr("draws"); !value.is_none()) {
      params.draws = draws = copy_array<double>(value);
      for (double draw : draws) require(draw >= 0 && draw <= 1, "a draw is out of range");
      require(params.temperature > 0, "draws need a temperature");
      params.candidates = candidates.reserve(draws.size());
    }
    return params;
  }

  nb::tuple to_python(const SampleParams& params) {
    const bool has_candidate_logprobs = params.wants_logprob && params.candidates.k;
    return nb::make_tuple(
        params.token, params.wants_logprob ? nb::cast(params.logprob) : nb::none(),
        top_logprobs.to_python(params.top_logprobs), candidates.to_python(params.candidates),
        has_candidate_logprobs ? to_numpy(std::move(candidates.logprobs), params.candidates.size)
                               : nb::none(),
        params.logits_out ? to_numpy(std::move(logits), logits.size()) : nb::none());
  }
};

nb::object run(Program& program, nb::handle batch, nb::handle state, nb::sequence requested) {
  Step step = read_step(program, batch, state);
  std::deque<SampleBuffers> buffers;
  std::vector<SampleParams> params;
  for (nb::handle row : requested)
    params.push_back(buffers.emplace_back().read(row, program.vocabulary));
  const size_t output_rows = step.output_rows.size();
  std::deque<std::vector<float>> output_buffers;
  for (const NamedValue& output : program.outputs)
    step.named_outputs.push_back(output_buffers.emplace_back(output_rows * output.width).data());
  bool finished;
  {
    nb::gil_scoped_release unlocked;
    finished = program.run(step, params);
  }
  if (!finished) return nb::none();
  nb::list samples;
  for (size_t row = 0; row < params.size(); ++row)
    samples.append(buffers[row].to_python(params[row]));
  nb::dict outputs;
  for (size_t i = 0; i < output_buffers.size(); ++i) {
    const auto& [name, width] = program.outputs[i];
    outputs[nb::cast(name)] = to_numpy(std::move(output_buffers[i]), output_rows, width);
  }
  return nb::make_tuple(samples, outputs);
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<View>(module, "View").def(nb::init<>()).def(nb::init<int64_t, int, int, bool>());
  nb::class_<Program> program(module, "Program");
  program
      .def(nb::init<CpuContext&, int, int64_t, int64_t>(), "cpu"_a, "rows"_a, "arena_bytes"_a,
           "scratch_bytes_per_thread"_a, nb::keep_alive<1, 2>())
      .def(nb::init<const Program&, int>(), "parent"_a, "rows"_a, nb::keep_alive<1, 2>())
      .def("run", &run)
      .def("replay", &Program::replay, nb::call_guard<nb::gil_scoped_release>())
      .def("interrupt", &Program::interrupt)
      .def("start_profile", &Program::start_profile)
      .def("profile", &Program::profile);
  bind_row_instructions(module, program);
  bind_sequence_instructions(module, program);
  bind_expert_instructions(module, program);
  bind_hidden_state(program);
}

}  // namespace unpad
