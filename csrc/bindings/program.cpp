// Running a step: Python's records in, checked; one tuple for each readout out.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <deque>

#include "bindings/instructions.h"

namespace unpad {

using namespace nb::literals;

namespace {

// Everything is copied: another thread could change an array after it has been checked.
template <class T = int32_t>
std::vector<T> copied(nb::handle array) {
  Array<const T> values;
  require(nb::try_cast(array, values, false), "an array is not flat, or has the wrong type");
  return {values.data(), values.data() + values.size()};
}

Step read_step(nb::handle batch, nb::handle state) {
  Step step;
  step.all.tokens = copied(batch.attr("tokens"));
  step.all.positions = copied(batch.attr("positions"));
  step.offsets = copied(batch.attr("offsets"));
  step.output_rows = copied(batch.attr("output_rows"));
  for (nb::handle table : state.attr("tables"))
    step.tables.push_back(
        {copied(table.attr("pages")), copied(table.attr("offsets")), copied(table.attr("copies"))});
  step.source_slots = copied(state.attr("source_slots"));
  step.target_slots = copied(state.attr("target_slots"));
  step.replay_rows = copied(state.attr("replay_rows"));
  return step;
}

template <class T>
nb::object to_numpy(std::vector<T>&& values, size_t size) {
  auto* owned = new std::vector<T>(std::move(values));
  nb::capsule owner(owned, [](void* held) noexcept { delete static_cast<std::vector<T>*>(held); });
  return nb::cast(nb::ndarray<nb::numpy, T>(owned->data(), {size}, owner));
}

struct RankingMemory {
  Indices ids;
  std::vector<float> scores, keys, logprobs;

  Ranking reserve(int wanted) {
    ids.resize(wanted), scores.resize(wanted), keys.resize(wanted), logprobs.resize(wanted);
    return {wanted, 0, ids.data(), scores.data(), keys.data(), logprobs.data()};
  }

  nb::object take(const Ranking& ranking) {
    if (!ranking.wanted) return nb::none();
    return nb::make_tuple(to_numpy(std::move(ids), ranking.found),
                          to_numpy(std::move(scores), ranking.found),
                          to_numpy(std::move(keys), ranking.found));
  }
};

// Holds what one Readout points to.
struct ReadoutMemory {
  Indices repeated, biased, allowed;
  std::vector<float> biases, logits;
  std::vector<double> draws;
  RankingMemory likeliest, candidates;

  Readout read(nb::handle from, int vocabulary) {
    const auto whole = [&](const char* name, int absent) {
      const nb::object value = from.attr(name);
      if (value.is_none()) return absent;
      int number = 0;
      require(nb::try_cast(value, number) && number >= 0,
              "a readout's count or id is out of range");
      return number;
    };
    const auto real = [&](const char* name, double low, double high) {
      double number = 0;
      require(nb::try_cast(from.attr(name), number) && number >= low && number <= high,
              "a readout's number is out of range");
      return number;
    };
    const auto ids = [&](const char* name, Indices& kept) {
      if (const nb::object value = from.attr(name); !value.is_none()) kept = copied(value);
      for (int id : kept) require(id >= 0 && id < vocabulary, "an id is outside the vocabulary");
      return std::span<const int32_t>(kept);
    };

    Readout to;
    if (from.attr("keep_logits").is(Py_True))
      logits.resize(vocabulary), to.kept_logits = logits.data();
    const int logprobs = whole("logprobs", -1);
    to.wants_logprob = logprobs >= 0;
    to.likeliest = likeliest.reserve(std::clamp(logprobs, 0, vocabulary));
    to.target = whole("target", -1);
    require(to.target < vocabulary, "a target is outside the vocabulary");
    to.normalise = from.attr("normalise").is(Py_True);
    to.repeated = ids("repeated", repeated);
    to.repetition_penalty = real("repetition_penalty", 1e-30, 1e30);
    to.biased = ids("biased", biased);
    if (!biased.empty()) biases = copied<float>(from.attr("biases"));
    require(biases.size() == biased.size(), "each biased id needs a bias");
    for (float bias : biases) require(bias < INFINITY, "a bias is NaN or +inf");
    to.biases = biases.data();
    to.allowed = ids("allowed", allowed);
    to.restricted = !from.attr("allowed").is_none();
    to.temperature = real("temperature", 0, 1e30);
    require(to.temperature == 0 || to.temperature >= 1e-30f, "the temperature is too small");
    to.top_k = whole("top_k", 0);
    to.top_p = real("top_p", 0, 1);
    to.min_p = real("min_p", 0, 1);
    to.keep_at_least = whole("keep_at_least", 1);
    to.draw = real("draw", 0, 1);
    to.candidates = candidates.reserve(std::min(whole("candidates", 0), vocabulary));
    if (const nb::object value = from.attr("draws"); !value.is_none()) {
      to.draws = draws = copied<double>(value);
      for (double draw : draws) require(draw >= 0 && draw <= 1, "a draw is out of range");
      require(to.temperature > 0, "draws need a temperature");
      to.candidates = candidates.reserve(draws.size());
    }
    return to;
  }

  nb::tuple answer(const Readout& readout) {
    const bool ranked_logprobs = readout.wants_logprob && readout.candidates.wanted;
    return nb::make_tuple(
        readout.token, readout.wants_logprob ? nb::cast(readout.logprob) : nb::none(),
        likeliest.take(readout.likeliest), candidates.take(readout.candidates),
        ranked_logprobs ? to_numpy(std::move(candidates.logprobs), readout.candidates.found)
                        : nb::none(),
        readout.kept_logits ? to_numpy(std::move(logits), logits.size()) : nb::none());
  }
};

nb::object run(Program& program, nb::handle batch, nb::handle state, nb::sequence wanted) {
  Step step = read_step(batch, state);
  std::deque<ReadoutMemory> memories;
  std::vector<Readout> readouts;
  for (nb::handle readout : wanted)
    readouts.push_back(memories.emplace_back().read(readout, program.vocabulary));
  bool finished;
  {
    nb::gil_scoped_release unlocked;
    finished = program.run(step, readouts);
  }
  if (!finished) return nb::none();
  nb::list answers;
  for (size_t row = 0; row < readouts.size(); ++row)
    answers.append(memories[row].answer(readouts[row]));
  return answers;
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<View>(module, "View").def(nb::init<>()).def(nb::init<int64_t, int, int, bool>());
  nb::class_<Program> program(module, "Program");
  program
      .def(nb::init<Processor&, int, int64_t, int64_t>(), "processor"_a, "rows"_a, "arena_bytes"_a,
           "scratch_bytes_per_thread"_a, nb::keep_alive<1, 2>())
      .def(nb::init<const Program&, int>(), "beside"_a, "rows"_a, nb::keep_alive<1, 2>())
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
