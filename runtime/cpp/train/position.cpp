#include "train/position.h"

#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/jit/api/module.h>

#include <tuple>

#include "common/input_error.h"
#include "data/random.h"
#include "embed/engine.h"

namespace scriptoptim {
namespace {

// A stored format: these keys, and the numbers that random.h and the data's checksum give. Change any of
// them only with the version, and go on reading the old one.
constexpr int64_t kVersion = 1;
constexpr char kVersionKey[] = "train.version";
constexpr std::string_view kSettingKeys = "train.set.";

template <typename Number>
struct Key {
  const char* name;
  Number Position::* member;
  // A checkpoint from before the key existed lacks it.
  bool optional = false;
};

constexpr Key<int64_t> kIntegers[] = {
    {"train.rows", &Position::rows},
    {"train.checksum", &Position::checksum},
    {"train.batch_size", &Position::batch_size},
    {"train.seed", &Position::seed},
    {"train.shuffle", &Position::shuffle},
    {"train.origin", &Position::origin},
    {"train.batches_done", &Position::steps_done},
    {"train.loss_rows", &Position::loss_rows},
    {"train.accumulate", &Position::accumulate, true},
    {"train.drop_last", &Position::drop_last, true},
    {"train.eval_checksum", &Position::eval_checksum, true},
    {"train.patience", &Position::patience, true},
    {"train.best_epoch", &Position::best_epoch, true},
    {"train.evaluation_due", &Position::evaluation_due, true},
    {"train.weighing", &Position::weighing, true},
};
constexpr Key<double> kReals[] = {
    {"train.loss_sum", &Position::loss_sum},
    {"train.best_loss", &Position::best_loss, true},
    {"train.kept_loss", &Position::kept_loss, true},
};

enum Stream : uint64_t { kOrder, kModel };

Position read(const c10::impl::GenericDict& state) {
  const auto value = [&](const char* key) {
    if (!state.contains(key)) throw std::runtime_error(c10::str("its host_state lacks ", key));
    return state.at(key).toTensor().item();
  };
  if (const int64_t version = value(kVersionKey).toLong(); version != kVersion) {
    throw std::runtime_error(c10::str("its position has version ", version, ", but this runner reads ",
                                      kVersion, "; upgrade scriptoptim"));
  }
  Position position;
  for (const auto& [key, member, optional] : kIntegers) {
    if (!optional || state.contains(key)) position.*member = value(key).toLong();
  }
  for (const auto& [key, member, optional] : kReals) {
    if (!optional || state.contains(key)) position.*member = value(key).toDouble();
  }
  for (const auto& entry : state) {
    if (const std::string& key = entry.key().toStringRef(); key.starts_with(kSettingKeys))
      position.settings[key.substr(kSettingKeys.size())] = value(key.c_str()).toDouble();
  }
  if (position.steps_done < 0) throw std::runtime_error("its position is damaged");
  return position;
}

std::string difference(const Position& stored, const Position& wanted) {
  if (stored.batch_size != wanted.batch_size) return c10::str("with --batch-size ", stored.batch_size);
  if (stored.seed != wanted.seed) return c10::str("with --seed ", stored.seed);
  if (stored.shuffle != wanted.shuffle) return stored.shuffle ? "without --no-shuffle" : "with --no-shuffle";
  if (stored.accumulate != wanted.accumulate) return c10::str("with --accumulate ", stored.accumulate);
  if (stored.drop_last != wanted.drop_last)
    return stored.drop_last ? "with --drop-last" : "without --drop-last";
  if (stored.rows != wanted.rows) return c10::str("on other --data, of ", stored.rows, " rows");
  if (stored.checksum != wanted.checksum) return "on other --data";
  return "";
}

}  // namespace

std::vector<int64_t> Position::next_rows() const {
  const int64_t step = steps_done % steps_per_epoch();
  const int64_t first = step * rows_per_step();
  const uint64_t key = mix(mix(seed, kOrder), origin + steps_done - step);
  std::vector<int64_t> next(std::min(rows_per_step(), rows_per_epoch() - first));
  for (int64_t i = 0; i < std::ssize(next); ++i)
    next[i] = shuffle ? shuffled(first + i, rows, key) : first + i;
  return next;
}

uint64_t Position::next_seed() const { return mix(mix(seed, kModel), origin + steps_done); }

std::optional<Position> stored_position(const torch::jit::Module& job, const std::string& path,
                                        const Position& wanted) {
  if (!host_state(job).contains(kVersionKey)) return std::nullopt;
  const Position stored =
      as_input_error([&] { return read(host_state(job)); }, "cannot resume " + path + ": ");
  if (const std::string cause = difference(stored, wanted); !cause.empty()) {
    throw InputError(
        path + " is a checkpoint of a run " + cause +
        "\n  Finish it with the same flags, or empty its host_state to start another run from it.");
  }
  return stored;
}

void store_position(torch::jit::Module& job, const Position& position) {
  const c10::impl::GenericDict state = host_state(job);
  state.insert_or_assign(kVersionKey, at::scalar_tensor(kVersion, at::kLong));
  for (const auto& key : kIntegers)
    state.insert_or_assign(key.name, at::scalar_tensor(position.*key.member, at::kLong));
  for (const auto& key : kReals)
    state.insert_or_assign(key.name, at::scalar_tensor(position.*key.member, at::kDouble));
  for (const auto& [name, value] : position.settings)
    state.insert_or_assign(std::string(kSettingKeys) + name, at::scalar_tensor(value, at::kDouble));
}

void clear_position(torch::jit::Module& job) {
  const c10::impl::GenericDict state = host_state(job);
  std::ignore = state.erase(kVersionKey);
  for (const auto& key : kIntegers) std::ignore = state.erase(key.name);
  for (const auto& key : kReals) std::ignore = state.erase(key.name);
  for (const auto& entry : state.copy()) {
    if (entry.key().toStringRef().starts_with(kSettingKeys)) std::ignore = state.erase(entry.key());
  }
}

}  // namespace scriptoptim
