#include "runner/place.h"

#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/jit/api/module.h>

#include <tuple>

#include "runner/input_error.h"
#include "runner/random.h"

namespace scriptoptim {
namespace {

// A stored format: these keys, and the numbers that random.h and the data's checksum give. Change any of
// them only with the version, and go on reading the old one.
constexpr int64_t kVersion = 1;
constexpr char kVersionKey[] = "train.version";
constexpr char kLossKey[] = "train.loss_sum";
constexpr std::pair<const char*, int64_t Place::*> kIntegers[] = {
    {"train.rows", &Place::rows},
    {"train.checksum", &Place::checksum},
    {"train.batch_size", &Place::batch_size},
    {"train.seed", &Place::seed},
    {"train.shuffle", &Place::shuffle},
    {"train.origin", &Place::origin},
    {"train.batches_done", &Place::batches_done},
    {"train.loss_rows", &Place::loss_rows},
};

enum Stream : uint64_t { kOrder, kModel };

c10::impl::GenericDict host_state(const torch::jit::Module& job) {
  return job.attr("host_state").toGenericDict();
}

Place read(const c10::impl::GenericDict& state) {
  const auto value = [&](const char* key) {
    if (!state.contains(key)) throw std::runtime_error(c10::str("its host_state lacks ", key));
    return state.at(key).toTensor().item();
  };
  if (const int64_t version = value(kVersionKey).toLong(); version != kVersion) {
    throw std::runtime_error(c10::str("its place has version ", version, ", but this runner reads ", kVersion,
                                      "; upgrade scriptoptim"));
  }
  Place place;
  for (const auto& [key, member] : kIntegers) place.*member = value(key).toLong();
  place.loss_sum = value(kLossKey).toDouble();
  if (place.batches_done < 0) throw std::runtime_error("its place is damaged");
  return place;
}

std::string difference(const Place& stored, const Place& wanted) {
  if (stored.batch_size != wanted.batch_size) return c10::str("with --batch-size ", stored.batch_size);
  if (stored.seed != wanted.seed) return c10::str("with --seed ", stored.seed);
  if (stored.shuffle != wanted.shuffle) return stored.shuffle ? "without --no-shuffle" : "with --no-shuffle";
  if (stored.rows != wanted.rows) return c10::str("on other --data, of ", stored.rows, " rows");
  if (stored.checksum != wanted.checksum) return "on other --data";
  return "";
}

}  // namespace

std::vector<int64_t> Place::next_rows() const {
  const int64_t batch = batches_done % batches_per_epoch();
  const int64_t first = batch * batch_size;
  const uint64_t key = mix(mix(seed, kOrder), origin + batches_done - batch);
  std::vector<int64_t> next(std::min(batch_size, rows - first));
  for (int64_t i = 0; i < std::ssize(next); ++i)
    next[i] = shuffle ? shuffled(first + i, rows, key) : first + i;
  return next;
}

uint64_t Place::next_seed() const { return mix(mix(seed, kModel), origin + batches_done); }

std::optional<Place> stored_place(const torch::jit::Module& job, const std::string& path,
                                  const Place& wanted) {
  if (!host_state(job).contains(kVersionKey)) return std::nullopt;
  const Place stored = as_input_error([&] { return read(host_state(job)); }, "cannot resume " + path + ": ");
  if (const std::string cause = difference(stored, wanted); !cause.empty()) {
    throw InputError(
        path + " is a checkpoint of a run " + cause +
        "\n  Finish it with the same flags, or empty its host_state to start another run from it.");
  }
  return stored;
}

void store_place(torch::jit::Module& job, const Place& place) {
  const c10::impl::GenericDict state = host_state(job);
  state.insert_or_assign(kVersionKey, at::scalar_tensor(kVersion, at::kLong));
  for (const auto& [key, member] : kIntegers)
    state.insert_or_assign(key, at::scalar_tensor(place.*member, at::kLong));
  state.insert_or_assign(kLossKey, at::scalar_tensor(place.loss_sum, at::kDouble));
}

void clear_place(torch::jit::Module& job) {
  const c10::impl::GenericDict state = host_state(job);
  for (const char* key : {kVersionKey, kLossKey}) std::ignore = state.erase(key);
  for (const auto& [key, member] : kIntegers) std::ignore = state.erase(key);
}

}  // namespace scriptoptim
